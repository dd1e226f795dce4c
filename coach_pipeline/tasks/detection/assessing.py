"""Chooses a detector's thresholds, and writes its report."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from coach_pipeline.contract import files
from coach_pipeline.contract.atomic import write_text
from coach_pipeline.contract.errors import ModelError
from coach_pipeline.contract.params import unknown_name
from coach_pipeline.reporting.page import Background
from coach_pipeline.reporting.plots import figure, panel
from coach_pipeline.reporting.summary import Summary, Value
from coach_pipeline.runtime.engine import Engine
from coach_pipeline.runtime.model_folder import read_manifest
from coach_pipeline.tasks.detection import scoring
from coach_pipeline.tasks.detection.assessment import Assessment, standings
from coach_pipeline.tasks.detection.metrics import score_detections
from coach_pipeline.tasks.detection.report import render_detector, suspects_csv
from coach_pipeline.tasks.detection.thresholds import STEPS, Choice, Curve, choose
from coach_pipeline.tasks.detection.unrelated_prompts import Answers, Listening
from coach_pipeline.tasks.options import AssessmentOptions
from coach_pipeline.vision.average_precision import Matches
from coach_pipeline.vision.detector_graph import DEFAULT_THRESHOLD
from coach_pipeline.vision.labels import LabelledImages

Results = list[dict[str, Any]]
_PLOTTED_CLASSES = 3


@dataclass(frozen=True)
class Findings:
    scores: Summary
    page: str
    listening: Listening | None = None


def _read(path: Path) -> Results:
    return list(json.loads(path.read_bytes()))


def store_thresholds(run_dir: Path, options: AssessmentOptions) -> tuple[Matches, list[Choice]]:
    """From the validation split alone."""
    dataset = LabelledImages.read(run_dir / files.DATASET)
    matches = Matches(dataset.splits["valid"], _read(run_dir / files.PREDICTIONS))
    choices = {
        name: choose(Curve(matches, label), options.goal_of(name))
        for label, name in enumerate(dataset.classes)
    }
    thresholds = {name: choice.threshold for name, choice in choices.items()}
    manifest = read_manifest(run_dir).model_copy(update={"thresholds": thresholds})
    manifest.write(run_dir / files.MANIFEST)
    return matches, list(choices.values())


def assess_run(
    engine: Engine,
    run_dir: Path,
    rivals: Mapping[str, Path],
    options: AssessmentOptions,
    background: Background,
) -> Findings:
    """`rivals` gives other models' predictions for the same split. Slow answers are kept."""
    dataset = LabelledImages.read(run_dir / files.DATASET)
    valid, test, with_masks = dataset.splits["valid"], None, engine.description.masks
    matches, choices = store_thresholds(run_dir, options)
    if "test" in dataset.splits:
        if not (path := run_dir / files.TEST_PREDICTIONS).exists():
            found = scoring.detect(engine, dataset.classes, dataset.splits["test"])
            write_text(path, json.dumps(scoring.results_of(found)))
        test = _read(path)

    prompts, answers = scoring.unrelated(engine, options.unrelated_prompts), None
    with suppress(ModelError):
        answers = Answers.read(run_dir / files.UNRELATED)
    if not answers or answers.prompts != prompts:
        (answers := scoring.ask_unrelated(engine, prompts, valid)).write(run_dir / files.UNRELATED)

    others = {name: Matches(valid, _read(path)) for name, path in rivals.items()}
    listening = _listening(answers, choices)
    assessment = Assessment(dataset.classes, valid, matches, choices, others, listening)
    write_text(run_dir / files.SUSPECTS, "\ufeff" + suspects_csv(assessment))
    write_text(run_dir / files.THRESHOLD_CURVES, _plot(assessment))
    results = _read(run_dir / files.PREDICTIONS)
    scores = score_detections(dataset.classes, valid, results, with_masks)
    strangers = sorted(options.goals.keys() - set(dataset.classes))
    scores.warnings.extend(
        f"In `goals`: {unknown_name('class', n, dataset.classes)}" for n in strangers
    )
    scores.pictures["thresholds"] = run_dir / files.THRESHOLD_CURVES
    previews = sorted((run_dir / files.PREVIEWS).glob("[0-9]*.jpg"))[:6] if with_masks else []
    return _findings(assessment, scores, dataset, test, background, previews)


def assess_model(
    engine: Engine, dataset: LabelledImages, options: AssessmentOptions, background: Background
) -> Findings:
    """On any dataset, at the thresholds that the model has. Nothing is written."""
    classes, split, session = dataset.classes, dataset.splits[background.split], engine.session
    began = time.perf_counter()
    results = scoring.results_of(scoring.detect(engine, classes, split, ask_for_all=True))
    rate = len(split.samples) / (time.perf_counter() - began)
    speed: dict[str, Value] = {"provider": session.provider, "precision": engine.precision}
    background = replace(background, speed=speed | {"images_per_second": rate})
    test = None
    if background.split == "valid" and "test" in dataset.splits:
        found = scoring.detect(engine, classes, dataset.splits["test"], ask_for_all=True)
        test = scoring.results_of(found)
    choices = []
    for name in classes:
        question = engine.ask((name,), None, 1)
        is_trained = question.classes[0] in engine.description.classes
        reason = (
            "It is the model's own." if is_trained else "The default: it was not trained on this."
        )
        choices.append(Choice(question.thresholds[0], reason))
    prompts = [p for p in scoring.unrelated(engine, options.unrelated_prompts) if p not in classes]
    listening = _listening(scoring.ask_unrelated(engine, prompts, split), choices)
    assessment = Assessment(classes, split, Matches(split, results), choices, {}, listening)
    scores = score_detections(classes, split, results, engine.description.masks)
    return _findings(assessment, scores, dataset, test, background, [])


def _listening(answers: Answers, choices: Sequence[Choice]) -> Listening:
    """At the lowest threshold that any prompt is given."""
    return Listening(answers, min([DEFAULT_THRESHOLD, *(c.threshold for c in choices)]))


def _findings(
    assessment: Assessment,
    scores: Summary,
    dataset: LabelledImages,
    test_results: Results | None,
    background: Background,
    previews: Sequence[Path],
) -> Findings:
    test = None
    if test_results is not None:
        (test,) = standings(Matches(dataset.splits["test"], test_results), {})
        with_masks = "mask_ap" in scores.values
        on_test = score_detections(
            dataset.classes, dataset.splits["test"], test_results, with_masks
        )
        scores.values.update({f"test_{name}": value for name, value in on_test.values.items()})
    scores.values["verdict"] = " ".join(assessment.verdict()[1])
    rows = zip(scores.tables["per_class"], assessment.curves, assessment.choices, strict=True)
    for row, curve, choice in rows:
        row |= {"threshold": choice.threshold, **curve.at(choice.threshold)}
    scores.tables["comparison"] = [standing.row() for standing in assessment.standings]
    page = render_detector(background, scores, assessment, test, previews)
    return Findings(scores, page, assessment.listening)


def _plot(assessment: Assessment) -> str:
    """The commonest classes' curves, for Dagster."""
    pairs = zip(assessment.classes, assessment.curves, strict=True)
    panels = []
    for name, curve in sorted(pairs, key=lambda pair: -pair[1].objects)[:_PLOTTED_CLASSES]:
        at = {100 * step / STEPS: curve.at(step / STEPS) for step in range(0, STEPS + 1, 10)}
        lines = {
            measure: [(x, y) for x, values in at.items() if (y := values[measure]) is not None]
            for measure in ("precision", "recall", "f1")
        }
        panels.append(panel(name[:20], "confidence, in %", lines))
    return figure(panels)
