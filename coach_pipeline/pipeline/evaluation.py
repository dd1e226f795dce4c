"""Writes a run's scores and report, or those of any model on any dataset."""

import json
import shutil
import tempfile
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from coach_pipeline.contract import files
from coach_pipeline.contract.atomic import write_text
from coach_pipeline.contract.errors import DatasetError, InputError, ModelError, SettingsError
from coach_pipeline.contract.events import Event, Notice, Warned
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.datasets.reading import Reading
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.pipeline import baselines
from coach_pipeline.pipeline.project import Project, Speed
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.recipes.detector import DetectorRecipe
from coach_pipeline.registry.versions import identity
from coach_pipeline.reporting.page import Background, render_scores
from coach_pipeline.reporting.summary import Value
from coach_pipeline.runtime.model_folder import read_manifest
from coach_pipeline.tasks.detection import assessing
from coach_pipeline.tasks.detection.assessing import Findings
from coach_pipeline.tasks.options import AssessmentOptions

METRICS_VERSION = 1


def report_on_run(project: Project, run: Run) -> Generator[Event, None, Findings]:
    run.require_predictions()
    manifest, speed = read_manifest(run.folder), Speed(values={})
    with suppress(ModelError):
        speed = Speed.read(run.folder / files.SPEED)
    recipe = find_recipe(manifest.recipe)
    background = Background(
        f"{project.name}: {manifest.recipe}, run {run.folder.name}",
        curves=run.folder / files.CURVES if run.has(files.CURVES) else None,
        speed=speed.values,
        lineage=_lineage(manifest),
    )
    with ExitStack() as stack:
        if isinstance(recipe, DetectorRecipe):
            yield from project.acquire_device(stack, "the report")
            stack.enter_context(run.locked())
            rivals = (yield from _rivals(project, run)) if project.settings.compare else {}
            yield Notice(message="Choosing thresholds, and writing the report.")
            engine = recipe.engine(run.folder, project.settings.device)
            findings = assessing.assess_run(
                engine, run.folder, rivals, project.settings, background
            )
        else:
            stack.enter_context(run.locked())
            scores = recipe.evaluate(run.folder)
            findings = Findings(scores, render_scores(background, scores))
        metrics = {"format_version": METRICS_VERSION, "split": "valid"}
        metrics |= {**findings.scores.values, **findings.scores.tables}
        write_text(run.folder / files.METRICS, json.dumps(metrics, indent=1, default=str) + "\n")
        write_text(run.folder / files.REPORT, findings.page)
    return findings


def _rivals(project: Project, run: Run) -> Generator[Event, None, dict[str, Path]]:
    scored = yield from baselines.score_untuned(run, project.context)
    rivals, registry = {"the untuned model": scored.predictions}, project.registry
    try:
        number = registry.current_number()
        if number and registry.version(number).identity != identity(read_manifest(run.folder)):
            title = f"the current model (version {number})"
            folder = registry.path(number)
            scored = yield from baselines.score_model(title, folder, run, project.context)
            rivals[title] = scored.predictions
    except (InputError, ModelError, SettingsError) as error:
        yield Warned(message=f"The report leaves out the current model: {error}")
    return rivals


def _lineage(manifest: Manifest) -> dict[str, Value]:
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in manifest.lineage
    }


def report_on_model(
    model_dir: Path,
    folder: Path,
    split: str | None,
    how: Reading,
    options: AssessmentOptions,
    device: str,
) -> tuple[str, Findings]:
    """The split that was scored, and what was found. Neither folder is written to."""
    manifest = read_manifest(model_dir)
    recipe = find_recipe(manifest.recipe)
    title = f"{folder.resolve().name}: {manifest.recipe}, from {Path(*model_dir.parts[-3:])}"
    if isinstance(recipe, DetectorRecipe):
        engine = recipe.engine(model_dir, device)
        dataset = recipe.read_images(folder, how)._labels
        split = _choose_split(split, [n for n, s in dataset.splits.items() if s.samples], folder)
        how.report(Notice(message=f"Scoring the model on {split}."))
        background = Background(title, split, chose_the_model=False, lineage=_lineage(manifest))
        return split, assessing.assess_model(engine, dataset, options, background)
    split = _choose_split(split, ["valid"], folder)
    with tempfile.TemporaryDirectory() as stage:
        recipe.read_dataset(folder).write(Path(stage, files.DATASET))
        for name in (files.MANIFEST, *manifest.runtime_hashes):
            shutil.copyfile(model_dir / name, Path(stage, name))
        recipe.predict_validation(Path(stage), device)
        scores = recipe.evaluate(Path(stage))
    background = Background(title, chose_the_model=False, lineage=_lineage(manifest))
    return split, Findings(scores, render_scores(background, scores))


def _choose_split(wanted: str | None, splits: Sequence[str], folder: Path) -> str:
    for name in [wanted] if wanted else ["valid", "test", "train"]:
        if name in splits:
            return name
    choices = f"Choose from: {', '.join(splits)}." if splits else "Add some labelled images."
    raise DatasetError(f"{folder} has no {wanted or 'labelled'} split to score. {choices}")
