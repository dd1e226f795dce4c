"""A detector's report."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from coach_pipeline.reporting.page import Background, as_data_uri, render
from coach_pipeline.reporting.spreadsheet import write_csv
from coach_pipeline.reporting.summary import Summary, Value
from coach_pipeline.tasks.detection import mistakes
from coach_pipeline.tasks.detection.assessment import Assessment, Standing
from coach_pipeline.tasks.detection.suspects import Suspect
from coach_pipeline.tasks.detection.thresholds import STEPS, step_of, steps_of
from coach_pipeline.vision.drawing import draw_box, shrunk

_GALLERY, _GALLERY_SIDE, _GALLERY_BYTES = 60, 520, 4_000_000
_SHOWN_SUSPECTS, _CROP_SIDE = 24, 220
_MATRIX_CLASSES, _MAX_BOXES, _PART_CELLS = 20, 400, 150_000
_SUSPECT_COLUMNS = "rank file_name image_id kind labelled found score left top width height"


def render_detector(
    background: Background,
    scores: Summary,
    assessment: Assessment,
    test: Standing | None,
    previews: Sequence[Path] = (),
) -> str:
    tone, sentences = assessment.verdict()
    csv = suspects_csv(assessment).encode("utf-8-sig")
    return render(
        Path(__file__).with_name("templates") / "detection.html",
        background,
        scores,
        tone=tone,
        sentences=sentences,
        assessment=assessment,
        test=test,
        matrix=_matrix(assessment),
        by_size=_by_size(assessment),
        suspects=[_suspect_card(assessment, s) for s in assessment.suspects[:_SHOWN_SUSPECTS]],
        suspects_csv=as_data_uri(csv, "text/csv"),
        previews=previews,
        data={
            "steps": STEPS,
            "kinds": mistakes.KINDS,
            "classes": _classes(assessment),
            "parts": _parts(assessment),
            "gallery": _gallery(assessment),
        },
    )


def suspects_csv(assessment: Assessment) -> str:
    def name(label: int | None) -> str:
        return "" if label is None else assessment.classes[label]

    def row(rank: int, suspect: Suspect) -> list[object]:
        sample = assessment.split.samples[suspect.image]
        names = [name(suspect.labelled), name(suspect.found)]
        score = suspect.score and round(suspect.score, 3)
        return [rank, sample.file_name, sample.id, suspect.kind, *names, score, *suspect.box_xywh]

    text = io.StringIO(newline="")
    rows = (row(rank, suspect) for rank, suspect in enumerate(assessment.suspects, start=1))
    write_csv(text, _SUSPECT_COLUMNS.split(), rows)
    return text.getvalue()


def _classes(assessment: Assessment) -> list[dict[str, Any]]:
    classes = []
    for name, curve, choice in zip(
        assessment.classes, assessment.curves, assessment.choices, strict=True
    ):
        right, wrong = (-np.diff(counts, append=0) for counts in (curve.right, curve.wrong))
        (steps,) = (right + wrong).nonzero()
        classes.append(
            {
                "name": name,
                "objects": curve.objects,
                "stored": step_of(choice.threshold),
                "reason": choice.reason,
                "counts": np.column_stack([steps, right[steps], wrong[steps]]).tolist(),
            }
        )
    return classes


def _parts(assessment: Assessment) -> list[list[Any]]:
    """For each image: whether it is faulty, and the best score of each class found in it."""
    matches, samples = assessment.analysis.matches, assessment.split.samples
    stored = np.array([step_of(choice.threshold) for choice in assessment.choices])
    parts = []
    for sample, rows in zip(samples, assessment.analysis.rows_by_image, strict=True):
        labels, firsts = np.unique(matches.labels[rows], return_index=True)
        steps = steps_of(matches.scores[rows[firsts]])
        # In a vast split, only the classes that come nearest to their thresholds.
        kept = (stored[labels] - steps).argsort()[: max(_PART_CELLS // len(samples), 1)]
        parts.append([int(bool(sample.annotations)), labels[kept].tolist(), steps[kept].tolist()])
    return parts


def _worst_images(assessment: Assessment) -> list[int]:
    """The worst for each class and kind of mistake, so that no filter is empty, then overall."""
    by_image = assessment.tally.mistakes
    ranked = sorted(range(len(by_image)), key=lambda image: -by_image[image].total())
    worst_at: dict[tuple[int, int], int] = {}
    for image in ranked:
        for key, count in by_image[image].items():
            if count > by_image[worst_at.setdefault(key, image)][key]:
                worst_at[key] = image
    return list(dict.fromkeys([*list(worst_at.values())[: _GALLERY // 2], *ranked]))[:_GALLERY]


def _gallery(assessment: Assessment) -> list[dict[str, Any]]:
    analysis, matches, cards, size = assessment.analysis, assessment.analysis.matches, [], 0
    for image in _worst_images(assessment):
        sample, rows = assessment.split.samples[image], analysis.rows_by_image[image]
        picture = _jpeg(shrunk(sample.open(), _GALLERY_SIDE)[0])
        truth = [
            [a.label, int(a.crowd), *(round(v, 1) for v in a.box_xywh)] for a in sample.annotations
        ]
        columns = [matches.labels[rows], steps_of(matches.scores[rows]), analysis.kinds[rows]]
        found = np.column_stack(
            [*columns, analysis.targets[rows], matches.boxes_xywh[rows].round()]
        )
        # A card is about as large as its picture, but for an image with thousands of objects.
        if (size := size + len(picture) + 40 * max(len(truth) - _MAX_BOXES, 0)) > _GALLERY_BYTES:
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


def _jpeg(picture: Image.Image) -> str:
    picture.save(content := io.BytesIO(), "JPEG", quality=72)
    return as_data_uri(content.getvalue(), "image/jpeg")


def _suspect_card(assessment: Assessment, suspect: Suspect) -> dict[str, Value]:
    sample = assessment.split.samples[suspect.image]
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
        None if label is None else assessment.classes[label]
        for label in (suspect.labelled, suspect.found)
    )
    seen = f"looks like {found} ({suspect.score:.2f})" if found else "nothing is seen there"
    claim = f"Labelled {labelled}, but {seen}" if labelled else f"Not labelled, but {seen}"
    return {"picture": _jpeg(picture), "claim": claim, "file": sample.file_name}


def _matrix(assessment: Assessment) -> dict[str, Any]:
    """The commonest classes. The rest share a row and a column."""
    counts = [curve.objects for curve in assessment.curves]
    shown = sorted(sorted(range(len(counts)), key=lambda label: -counts[label])[:_MATRIX_CLASSES])
    names = [assessment.classes[label] for label in shown] + ["(others)"] * (
        len(shown) < len(counts)
    )
    place = {None: len(names)} | {label: index for index, label in enumerate(shown)}
    cells = np.zeros((len(names) + 1,) * 2, int)
    for (labelled, found), count in assessment.tally.confusion.items():
        cells[place.get(labelled, len(shown)), place.get(found, len(shown))] += count
    return {"names": names, "cells": cells.tolist()}


def _by_size(assessment: Assessment) -> list[dict[str, Value]]:
    sizes = {"small": "small: under 32 × 32 px", "large": "large: from 96 × 96 px"}  # noqa: RUF001
    kinds = [mistakes.RIGHT, mistakes.MISS, mistakes.FALSE_ALARM]
    kinds += [mistakes.WRONG_CLASS, mistakes.LOOSE_BOX]
    return [
        {"size": sizes.get(size, size)}
        | {mistakes.KINDS[kind]: assessment.tally.by_size[size, kind] for kind in kinds}
        for size in mistakes.SIZES
    ]
