"""A threshold that is set by hand, as a new version of the live model."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from coach_pipeline.home.gate import GateRules
from coach_pipeline.home.registry import Registry, Version
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.reporting.page import Background, with_status
from coach_pipeline.stages.evaluation import Evaluation, evaluate_model, judge_with_live
from coach_pipeline.stages.golden import carry_golden
from coach_pipeline.stages.precisions import chosen_graphs, count_differences, without_graph
from coach_pipeline.tasks.image_task import ImageTask
from coach_pipeline.tasks.labelled_parts import measure_frames
from coach_pipeline.training.run_folder import Run
from coach_runtime import files
from coach_runtime.errors import DatasetError, SettingsError, unknown_name
from coach_runtime.models.backend import CPU
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.golden import carried_samples
from coach_runtime.models.manifest import Manifest
from coach_runtime.verdicts.operating_point import UNKNOWN_THRESHOLD
from coach_runtime.verdicts.results import UNKNOWN

_OF_THE_THRESHOLDS = (files.MANIFEST, files.METRICS, files.REPORT, files.VERSION, files.GOLDEN)


def pin_threshold(
    registry: Registry, value: float, class_name: str | None, rules: GateRules, reason: str | None
) -> tuple[int, str]:
    """Make the live model, at that threshold, a new live version, whatever the gate says.

    Return its number, and what the threshold does to the validation images.
    """
    number = registry.current_number()
    if number is None:
        raise SettingsError(f"Nothing has been promoted to {registry.folder}. Check the name.")
    live = registry.open(number)
    record = Version.read(live.path / files.VERSION)
    manifest = _pinned(live, value, class_name)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _link_model(live.path, folder)
        try:
            manifest = _with_agreeing_graphs(ModelFolder(folder, manifest))
            evaluation = _evaluate(ModelFolder(folder, manifest), live, rules, record)
            finding = " ".join([*evaluation.conclusion.describe_rates(), *evaluation.reasons])
            decision = evaluation.decision
            page = evaluation.page
            caveat = ""
        except DatasetError as error:
            finding = caveat = f"It was not scored at this threshold. {error}"
            decision = record.verdict
            report = live.path / files.REPORT
            page = report.read_text("utf-8") if report.exists() else ""
        finding = " ".join([finding, *_carry_golden(live, ModelFolder(folder, manifest))])
        manifest.write(folder)
        with registry.locked():
            if registry.current_number() != number:
                raise SettingsError(f"{registry.current} has changed meanwhile. Try again.")
            version = registry.find(manifest)
            if not version:
                version = registry.next_number()
                status = f"Version {version} is version {number}, with a threshold pinned by hand."
                decision = decision.model_copy(update={"version": version})
                registry.add(folder, decision, with_status(page, f"{status} {caveat}"), record)
            registry.switch(version, "promote", reason)
    return version, finding


def _link_model(version: Path, folder: Path) -> None:
    """Link a version's files into the folder, but for those that depend on its thresholds."""
    for path in version.iterdir():
        if path.name == files.ONNX_DATA:  # ONNX Runtime may refuse a link to it.
            shutil.copyfile(path, folder / path.name)
        elif path.name not in _OF_THE_THRESHOLDS:
            (folder / path.name).symlink_to(path)


def _carry_golden(live: ModelFolder, pinned: ModelFolder) -> list[str]:
    """Hand on the golden samples that the pinned model gets right, and name the others."""
    samples = carried_samples(live)
    if not samples:
        return []
    model = find_recipe(pinned.manifest.recipe).model_type.open(pinned)
    return [objection.reason for objection in carry_golden(model, samples, pinned.path)]


def _pinned(live: ModelFolder, value: float, class_name: str | None) -> Manifest:
    thresholds = live.manifest.fields.get("thresholds")
    if not thresholds:
        raise SettingsError(f"A model of {live.manifest.recipe} has no threshold to pin.")
    if not 0 < value < 1:
        raise SettingsError(f"The threshold is {value:g}. Give a number between 0 and 1.")
    if class_name is None:
        return live.manifest.with_fields(thresholds=dict.fromkeys(thresholds, value))
    if class_name in thresholds:
        return live.manifest.with_fields(thresholds=thresholds | {class_name: value})
    if class_name == UNKNOWN and UNKNOWN_THRESHOLD in live.manifest.fields:
        return live.manifest.with_fields(**{UNKNOWN_THRESHOLD: value})
    raise SettingsError(unknown_name("class", class_name, thresholds))


def _read_splits(folder: ModelFolder) -> Mapping[str, Any]:
    path = folder.path / files.DATASET
    if not path.exists():
        raise DatasetError("This version does not list its images: use `coach evaluate`.")
    return find_recipe(folder.manifest.recipe).task.read_splits(path)


def _with_agreeing_graphs(folder: ModelFolder) -> Manifest:
    """Return the manifest without any faster graph whose verdicts now differ from fp32's."""
    manifest = folder.manifest
    recipe = find_recipe(manifest.recipe)
    task = recipe.task
    if not isinstance(task, ImageTask):
        return manifest
    for provider, precision in chosen_graphs(manifest).items():
        valid = _read_splits(folder)["valid"]
        seen = []
        for one in ("fp32", precision):
            model = recipe.model_type.open(folder, "cpu" if provider == CPU else "auto", one)
            parts = task.parts(model, valid, task.predict(model, valid), measure_frames)
            seen.append(parts.predictions)
        if count_differences(*seen, point=model.operating_point):
            manifest = without_graph(manifest, precision)
    return manifest


def _evaluate(
    folder: ModelFolder, live: ModelFolder, rules: GateRules, record: Version
) -> Evaluation:
    recipe = find_recipe(folder.manifest.recipe)
    task = recipe.task
    background = Background(f"{recipe.name}, run {record.run}")
    model = recipe.model_type.open(folder)
    splits = _read_splits(folder)
    before = judge_with_live(recipe.model_type.open(live), live.path / files.DATASET, "valid")
    evaluation = evaluate_model(task, task.predict, model, splits, rules, background, before)
    Run(folder.path).write_metrics(evaluation.metrics)
    return evaluation
