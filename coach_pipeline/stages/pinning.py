"""A threshold that is set by hand, as a new version of the live model."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from coach_pipeline.home.gate import Decision, GateRules, decide
from coach_pipeline.home.registry import Registry, Version
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.reporting.page import Background, with_status
from coach_pipeline.stages.evaluation import conclude, lineage_facts
from coach_pipeline.stages.precisions import chosen_graphs, count_differences, without_graph
from coach_pipeline.tasks.base import Evidence
from coach_pipeline.tasks.image_task import ImageTask
from coach_pipeline.training.run_folder import Run
from coach_runtime import files
from coach_runtime.errors import DatasetError, SettingsError, unknown_name
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.manifest import Manifest
from coach_runtime.models.providers import CPU


@dataclass(frozen=True)
class Pinned:
    version: int
    finding: str  # What it does to the validation images, or why that is not known.


def pin_threshold(
    registry: Registry, value: float, class_name: str | None, rules: GateRules, reason: str | None
) -> Pinned:
    """It goes live whatever the gate would say, which is recorded."""
    if (number := registry.current_number()) is None:
        raise SettingsError(f"Nothing has been promoted to {registry.folder}. Check the name.")
    live = registry.open(number)
    record, manifest = Version.read(live.path / files.VERSION), _pinned(live, value, class_name)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for path in live.path.iterdir():
            if path.name not in (files.MANIFEST, files.METRICS, files.REPORT, files.VERSION):
                # ONNX Runtime may refuse a link to a data file.
                (shutil.copyfile if path.name == files.ONNX_DATA else os.symlink)(
                    path, folder / path.name
                )
        try:
            manifest = _with_agreeing_graphs(ModelFolder(folder, manifest))
            decision, page, finding = _evaluated(ModelFolder(folder, manifest), rules, record)
        except DatasetError as error:
            finding = f"It was not scored at this threshold. {error}"
            decision, report = record.verdict, live.path / files.REPORT
            page = report.read_text("utf-8") if report.exists() else ""
        manifest.write(folder)
        with registry.locked():
            if registry.current_number() != number:
                raise SettingsError(f"{registry.current} has changed meanwhile. Try again.")
            version = (known := registry.find(manifest)) or registry.next_number()
            if not known:
                status = f"Version {version} is version {number}, with a threshold pinned by hand."
                decision = decision.model_copy(update={"version": version})
                registry.add(folder, decision, with_status(page, f"{status} {finding}"), record)
            registry.switch(version, "promote", reason)
    return Pinned(version, finding)


def _pinned(live: ModelFolder, value: float, class_name: str | None) -> Manifest:
    if not (thresholds := live.manifest.fields.get("thresholds")):
        raise SettingsError(f"A model of {live.manifest.recipe} has no threshold to pin.")
    if not 0 < value < 1:
        raise SettingsError(f"The threshold is {value:g}. Give a number between 0 and 1.")
    if class_name is not None and class_name not in thresholds:
        raise SettingsError(unknown_name("class", class_name, thresholds))
    names = thresholds if class_name is None else [class_name]
    return live.manifest.with_fields(thresholds=thresholds | dict.fromkeys(names, value))


def _read_splits(folder: ModelFolder) -> dict[str, Any]:
    if not (path := folder.path / files.DATASET).exists():
        raise DatasetError("This version does not list its images: use `coach evaluate`.")
    return find_recipe(folder.manifest.recipe).task.read_splits(path)


def _with_agreeing_graphs(folder: ModelFolder) -> Manifest:
    """Return the manifest without any faster graph whose verdicts now differ from fp32's."""
    manifest, recipe = folder.manifest, find_recipe(folder.manifest.recipe)
    if not isinstance(task := recipe.task, ImageTask):
        return manifest
    for provider, precision in chosen_graphs(manifest).items():
        valid, seen = _read_splits(folder)["valid"], []
        for one in ("fp32", precision):
            model = recipe.model_type.open(folder, "cpu" if provider == CPU else "auto", one)
            seen.append(task.parts(model, valid, task.predict(model, valid)).predictions)
        if count_differences(*seen, point=model.operating_point):
            manifest = without_graph(manifest, precision)
    return manifest


def _evaluated(folder: ModelFolder, rules: GateRules, record: Version) -> tuple[Decision, str, str]:
    recipe = find_recipe(folder.manifest.recipe)
    task, model = recipe.task, recipe.model_type.open(folder, "auto", "auto")
    splits = _read_splits(folder)
    predictions, speed = task.predict_timed(model, splits["valid"])
    test = (splits["test"], task.predict(model, splits["test"])) if "test" in splits else None
    assessment = task.assess(Evidence(model, splits["valid"], predictions, rules, test))
    title = f"{recipe.name}, run {record.run}"
    background = Background(title, speed=speed, lineage=lineage_facts(folder.manifest))
    evaluation = conclude(assessment, decide(assessment, rules), background, folder.path)
    Run(folder.path).write_metrics(evaluation.metrics)
    finding = " ".join([*assessment.findings[:1], *evaluation.reasons])
    return evaluation.decision, evaluation.page, finding
