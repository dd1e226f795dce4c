"""A detector's sections of the report, and its previews."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coach_pipeline.contract.labels import Split
from coach_pipeline.reporting.page import Sections, as_data_uri, jpeg_uri
from coach_pipeline.reporting.pictures import save_picture
from coach_pipeline.reporting.plots import figure, panel
from coach_pipeline.reporting.summary import Value
from coach_pipeline.tasks.detection import mistakes
from coach_pipeline.tasks.detection.mistakes import MAX_SUSPECTS, Suspect
from coach_pipeline.tasks.detection.predictions import Results, detections_by_image
from coach_pipeline.tasks.detection.split_results import ModelScores, SplitResults
from coach_pipeline.tasks.detection.thresholds import STEPS, step_of, steps_of
from coach_pipeline.tasks.labelled_parts import LabelledParts, is_always_rejected
from coach_runtime.images.drawing import contact_sheet, draw_box, shrunk
from coach_runtime.spreadsheet import write_csv
from coach_runtime.verdicts.operating_point import (
    DetectorPrediction,
    OperatingPoint,
    over_thresholds,
)

_GALLERY, _GALLERY_SIDE, _GALLERY_BYTES = 60, 520, 4_000_000
_SHOWN_SUSPECTS, _CROP_SIDE = 24, 220
_MATRIX_CLASSES, _MAX_BOXES, _PART_CELLS = 20, 400, 150_000
_PLOTTED_CLASSES = 3
_PREVIEW_SIDE, _PREVIEWS, _ON_THE_SHEET = 800, 12, 4
_SUSPECT_COLUMNS = "rank file_name image_id kind labelled found score left top width height"


def sections(
    results: SplitResults,
    parts: LabelledParts,
    point: OperatingPoint,
    test: ModelScores | None,
    sizes: Sequence[Mapping[str, Value]],
    previews: Sequence[Path] = (),
    expected: str = "",
) -> Sections:
    csv = suspects_csv(results).encode("utf-8-sig")
    values = {
        "results": results,
        "test": test,
        "expected": expected,
        "max_suspects": MAX_SUSPECTS,
        "matrix": _matrix(results),
        "by_size": _by_size(results),
        "sizes": sizes,
        "suspects": [_suspect_card(results, s) for s in results.suspects[:_SHOWN_SUSPECTS]],
        "suspects_csv": as_data_uri(csv, "text/csv"),
        "previews": previews,
        "data": {
            "steps": STEPS,
            "kinds": mistakes.KINDS,
            "classes": _classes(results),
            "parts": _parts(results, parts, point),
            "gallery": _gallery(results),
        },
    }
    return Sections(Path(__file__).with_name("templates") / "detection.html", values)


def plot_thresholds(results: SplitResults) -> str:
    """Plot the commonest classes' curves, for Dagster."""
    pairs = zip(results.classes, results.curves, strict=True)
    panels = []
    for name, curve in sorted(pairs, key=lambda pair: -pair[1].objects)[:_PLOTTED_CLASSES]:
        at = {100 * step / STEPS: curve.at(step / STEPS) for step in range(0, STEPS + 1, 10)}
        lines = {
            measure: [(x, y) for x, values in at.items() if (y := values[measure]) is not None]
            for measure in ("precision", "recall", "f1")
        }
        panels.append(panel(name[:20], "confidence, in %", lines))
    return figure(panels)


def suspects_csv(results: SplitResults) -> str:
    def name(label: int | None) -> str:
        return "" if label is None else results.classes[label]

    def row(rank: int, suspect: Suspect) -> list[object]:
        sample = results.split.samples[suspect.image]
        names = [name(suspect.labelled), name(suspect.found)]
        score = suspect.score and round(suspect.score, 3)
        return [rank, sample.file_name, sample.id, suspect.kind, *names, score, *suspect.box_xywh]

    text = io.StringIO(newline="")
    rows = (row(rank, suspect) for rank, suspect in enumerate(results.suspects, start=1))
    write_csv(text, _SUSPECT_COLUMNS.split(), rows)
    return text.getvalue()


def _classes(results: SplitResults) -> list[dict[str, Any]]:
    classes = []
    for name, curve, threshold in zip(
        results.classes, results.curves, results.thresholds, strict=True
    ):
        right, wrong = (-np.diff(counts, append=0) for counts in (curve.right, curve.wrong))
        (steps,) = (right + wrong).nonzero()
        classes.append(
            {
                "name": name,
                "objects": curve.objects,
                "stored": step_of(threshold.value),
                "reason": threshold.reason,
                "counts": np.column_stack([steps, right[steps], wrong[steps]]).tolist(),
            }
        )
    return classes


def _parts(results: SplitResults, parts: LabelledParts, point: OperatingPoint) -> list[list[Any]]:
    """Return for each image if it is faulty, each class's best defect, and if it always fails."""
    stored = np.array([step_of(threshold.value) for threshold in results.thresholds])
    place = {name: label for label, name in enumerate(results.classes)}
    rows = []
    for is_faulty, one in zip(parts.is_faulty, parts.predictions, strict=True):
        assert isinstance(one, DetectorPrediction)
        miscount = point.rules.miscount(over_thresholds(one.candidates, point), one.pose)
        fails = bool(miscount) or is_always_rejected(one, point)
        violations = point.rules.violations(one.candidates, one.pose)
        violations.sort(key=lambda violation: -violation.score)
        labels, firsts = np.unique(np.array([place[v.label] for v in violations], int), True)
        steps = steps_of(np.array([violations[row].score for row in firsts]).round(7))
        # In a vast split, only the classes that come nearest to their thresholds.
        most = max(_PART_CELLS // len(results.split.samples), 1)
        kept = (stored[labels] - steps).argsort()[:most]
        rows.append([int(is_faulty), labels[kept].tolist(), steps[kept].tolist(), int(fails)])
    return rows


def _worst_images(results: SplitResults) -> list[int]:
    """Return the worst for each class and kind of mistake, then the worst overall."""
    by_image = results.tally.mistakes
    ranked = sorted(range(len(by_image)), key=lambda image: -by_image[image].total())
    worst_at: dict[tuple[int, int], int] = {}
    for image in ranked:
        for key, count in by_image[image].items():
            if count > by_image[worst_at.setdefault(key, image)][key]:
                worst_at[key] = image
    return list(dict.fromkeys([*list(worst_at.values())[: _GALLERY // 2], *ranked]))[:_GALLERY]


def _gallery(results: SplitResults) -> list[dict[str, Any]]:
    analysis = results.analysis
    matches = analysis.matches
    cards = []
    size = 0
    for image in _worst_images(results):
        sample = results.split.samples[image]
        rows = analysis.rows_by_image[image]
        picture = jpeg_uri(shrunk(sample.open(), _GALLERY_SIDE)[0])
        truth = [
            [a.label, int(a.crowd), *(round(v, 1) for v in a.box_xywh)] for a in sample.annotations
        ]
        columns = [matches.labels[rows], steps_of(matches.scores[rows]), analysis.kinds[rows]]
        found = np.column_stack(
            [*columns, analysis.targets[rows], matches.boxes_xywh[rows].round()]
        )
        # A card is about as large as its picture, but for an image with thousands of objects.
        size += len(picture) + 40 * max(len(truth) - _MAX_BOXES, 0)
        if size > _GALLERY_BYTES:
            break
        cards.append(
            {
                "name": sample.file_name,
                "size": [sample.width, sample.height],
                "picture": picture,
                "truth": truth,
                "found": found.astype(int).tolist(),
            }
        )
    return cards


def _suspect_card(results: SplitResults, suspect: Suspect) -> dict[str, Value]:
    sample = results.split.samples[suspect.image]
    left, top, width, height = suspect.box_xywh
    side = max(min(2 * max(width, height, 24), max(sample.width, sample.height)), 1)
    x, y = (
        round(min(max(middle - side / 2, 0), max(whole - side, 0)))
        for middle, whole in ((left + width / 2, sample.width), (top + height / 2, sample.height))
    )
    area = (x, y, min(x + round(side), sample.width), min(y + round(side), sample.height))
    picture, scale = shrunk(sample.open().crop(area), _CROP_SIDE)
    corners = (left - x, top - y, left - x + width, top - y + height)
    draw_box(picture, [value * scale for value in corners], "#D55E00", " ")
    labelled, found = (
        None if label is None else results.classes[label]
        for label in (suspect.labelled, suspect.found)
    )
    seen = f"looks like {found} ({suspect.score:.2f})" if found else "nothing is seen there"
    claim = f"Labelled {labelled}, but {seen}" if labelled else f"Not labelled, but {seen}"
    return {"picture": jpeg_uri(picture), "claim": claim, "file": sample.file_name}


def _matrix(results: SplitResults) -> dict[str, Any]:
    """Return the confusion matrix of the commonest classes. The rest share a row and a column."""
    counts = [curve.objects for curve in results.curves]
    shown = sorted(sorted(range(len(counts)), key=lambda label: -counts[label])[:_MATRIX_CLASSES])
    names = [results.classes[label] for label in shown] + ["(others)"] * (len(shown) < len(counts))
    place = {None: len(names)} | {label: index for index, label in enumerate(shown)}
    cells = np.zeros((len(names) + 1,) * 2, int)
    for (labelled, found), count in results.tally.confusion.items():
        cells[place.get(labelled, len(shown)), place.get(found, len(shown))] += count
    return {"names": names, "cells": cells.tolist()}


def _by_size(results: SplitResults) -> list[dict[str, Value]]:
    sizes = {"small": "small: under 32 × 32 px", "large": "large: from 96 × 96 px"}  # noqa: RUF001
    kinds = [mistakes.RIGHT, mistakes.MISS, mistakes.FALSE_ALARM]
    kinds += [mistakes.WRONG_CLASS, mistakes.LOOSE_BOX]
    return [
        {"size": sizes.get(size, size)}
        | {mistakes.KINDS[kind]: results.tally.by_size[size, kind] for kind in kinds}
        for size in mistakes.SIZES
    ]


def write_previews(
    split: Split, results: Results, thresholds: Mapping[str, float], folder: Path
) -> Path:
    """Draw some images with their labels in white, and return a sheet of the first few."""
    shown = split.samples[:: max(len(split.samples) // _PREVIEWS, 1)][:_PREVIEWS]
    detections = detections_by_image(split.model_copy(update={"samples": shown}), results)
    drawn = []
    for sample, found in zip(shown, detections, strict=True):
        picture, scale = shrunk(sample.open(), _PREVIEW_SIDE)
        for annotation in sample.annotations:
            left, top, width, height = (value * scale for value in annotation.box_xywh)
            draw_box(picture, (left, top, left + width, top + height), "white")
        limits = np.array([thresholds[name] for name in found.labels], np.float32)
        drawn.append(found[found.scores >= limits].draw(picture))
        save_picture(drawn[-1], folder / f"{len(drawn):02}.jpg", quality=75)
    sheet = contact_sheet(drawn[:_ON_THE_SHEET], columns=2, side=400)
    return save_picture(sheet, folder / "sheet.jpg", quality=75)
