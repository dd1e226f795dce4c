"""The evaluation stage: scores, the gate's reasons and the report, from one set of figures."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from coach_pipeline.contract.events import Listener, Notice, Warned, ignore
from coach_pipeline.contract.job import Job
from coach_pipeline.contract.params import differences, essential
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.home import goals
from coach_pipeline.home.gate import CurrentModel, Decision, GateRules, conclusion_of, decide
from coach_pipeline.home.registry import Registry
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.reporting.conclusion import Conclusion
from coach_pipeline.reporting.page import Background, render
from coach_pipeline.stages.active_run import ActiveRun, code_key
from coach_pipeline.stages.export import export
from coach_pipeline.stages.golden import check_golden, golden_folders, golden_key
from coach_pipeline.stages.predictions import predict, stored_predictions, valid_predictions
from coach_pipeline.stages.untuned import export_untuned_like
from coach_pipeline.tasks.base import Assessment, Evidence, Task, predict_timed
from coach_pipeline.tasks.image_task import ImageTask
from coach_pipeline.tasks.labelled_parts import Verdicts, measure_frames
from coach_pipeline.tasks.rates import rate_rows
from coach_pipeline.tasks.scores import Scores
from coach_runtime import files
from coach_runtime.errors import DatasetError, InputError, ModelError, NewerFormat, SettingsError
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.manifest import Manifest
from coach_runtime.models.model import Model
from coach_runtime.storage import file_sha256, json_sha256, remove, write_json, write_text
from coach_runtime.stored import Stored


@dataclass(frozen=True)
class Evaluation:
    assessment: Assessment
    decision: Decision
    conclusion: Conclusion
    page: str
    run_dir: Path

    @property
    def metrics(self) -> dict[str, Any]:
        """As in metrics.json."""
        return {**self.assessment.summary.values, **self.assessment.summary.tables}

    @property
    def reasons(self) -> list[str]:
        """Why the gate would refuse the model. Empty if it would pass."""
        return self.decision.faults

    @property
    def report(self) -> Path:
        return self.run_dir / files.REPORT


@dataclass(frozen=True)
class LiveVerdicts:
    """What the live model makes of the parts that another is scored on."""

    version: int
    verdicts: Verdicts


class _Record(Stored):
    """`evaluation.json`."""

    decision: Decision
    key: str  # Of all that went into the decision, and came out with it.


def evaluate(active: ActiveRun) -> Evaluation:
    """Score the run's model, apply the gate's rules, and write the report."""
    with active.working_on("evaluation"):
        manifest = export(active)
        if not stored_predictions(active):
            predict(active, manifest)
        state = _registry_state(active, manifest)
        assessment, decision, live = _assess(active, manifest, state)
        status = f"It is live, as version {state.current}."
        background = Background(
            f"{active.name}: {manifest.recipe}, run {active.run.folder.name}",
            status=status if state.is_live else "It is not live.",
            curves=active.path(files.CURVES) if active.run.has(files.CURVES) else None,
            speed=valid_predictions(active).speed,
            lineage=manifest.lineage,
        )
        evaluation = conclude(assessment, decision, background, active.run.folder, live)
        active.run.write_metrics(evaluation.metrics)
        write_text(active.path(files.EVALUATION_PAGE), evaluation.page)
        remove(evaluation.report)  # Until the gate has written its own.
        evaluation.report.symlink_to(files.EVALUATION_PAGE)
        record = _Record(decision=decision, key=_key(active, state, decision))
        record.write(active.path(files.EVALUATION))
        return evaluation


def _assess(
    active: ActiveRun, manifest: Manifest, state: "_RegistryState"
) -> tuple[Assessment, Decision, LiveVerdicts | None]:
    """Assess the model on valid and test, beside the untuned and the current one."""
    test = untuned = current = other = None
    if "test" in active.splits:
        split = active.splits["test"]
        test = split, active.predict(active.task, active.own_model(), split).predictions
        write_json(active.path(files.TEST_PREDICTIONS), test[1])
    if active.compares and active.recipe.has_untuned:
        untuned = score_untuned(active, manifest)
    if active.compares and active.registry and state.current and not state.is_live:
        current, other = score_current(active, active.registry, state.current)
    shown = [one for one in (untuned, other) if one and one.predictions is not None]
    active.emit(Notice(message="Writing the report."))
    evidence = Evidence(
        active.own_model(),
        active.splits["valid"],
        valid_predictions(active).predictions,
        active.rules,
        test,
        {one.title: one.predictions for one in shown if active.rules.compare},
        active.run.folder,
        active.frames_of,
    )
    assessment = active.task.assess(evidence)
    if isinstance(evidence.model, ImageModel):
        folders = golden_folders(active.rules, active.registry)
        assessment.objections += check_golden(evidence.model, folders, active.run.folder)
    live = None
    if current and other:
        current.lead = assessment.leads.get(other.title)
        if current.now and other.verdicts and assessment.verdicts:
            live = LiveVerdicts(current.version, other.verdicts)
            ours = Verdicts.joined(list(assessment.verdicts.values()))
            current.now.mistakes = other.verdicts.on_the_parts_of(ours).mistakes()
    base = untuned.scores if untuned else None
    return assessment, decide(assessment, active.rules, base, current, state.rolled_back_as), live


def stored_decision(active: ActiveRun) -> Decision | None:
    """Return the last evaluation's decision, if another evaluation would give the same."""
    state = _registry_state(active, export(active))
    record = _Record.read_or_none(active.path(files.EVALUATION))
    if record and record.key == _key(active, state, record.decision):
        return record.decision
    return None


@dataclass(frozen=True)
class _RegistryState:
    current: int | None = None
    is_live: bool = False
    rolled_back_as: int | None = None


def _registry_state(active: ActiveRun, manifest: Manifest) -> _RegistryState:
    registry = active.registry
    if not registry:
        return _RegistryState()
    current = registry.current_number()
    record = registry.record(current) if current else None
    is_live = record is not None and record.identity == manifest.identity
    return _RegistryState(current, is_live, registry.rolled_back_as(manifest))


def _key(active: ActiveRun, state: _RegistryState, decision: Decision) -> str:
    paths = map(active.path, (files.MANIFEST, files.METRICS, files.EVALUATION_PAGE))
    rules = active.rules.model_dump(include=set(GateRules.model_fields))
    place = str(active.registry and active.registry.folder)
    hashes = [path.exists() and file_sha256(path) for path in paths]
    inputs = [hashes, rules, active.compares, place, vars(state), code_key()]
    inputs += golden_key(golden_folders(active.rules, active.registry))
    return json_sha256([*inputs, decision.model_dump()])


def evaluate_on(
    recipe: AnyRecipe,
    model: Model,
    folder: Path,
    split: str | None,
    reading: ReadOptions,
    rules: GateRules,
    live_model: Model | None = None,
) -> tuple[str, Evaluation]:
    """Score any model on any dataset, at its own thresholds. Return the split's name too."""
    task = recipe.task
    with TemporaryDirectory() as scratch:
        listing = Path(scratch, files.DATASET)
        task.read_dataset(folder, reading).write(listing)
        splits = task.read_splits(listing)
        name = _choose_split(folder, splits, split)
        live = judge_with_live(live_model, listing, name, reading.report) if live_model else None
    reading.report(Notice(message=f"Scoring the model on {name}."))
    source = Path(*model.folder.path.parts[-3:])
    background = Background(f"{folder.resolve().name}: {recipe.name}, from {source}", name, False)
    predict = task.predict_unseen if isinstance(task, ImageTask) else task.predict
    return name, evaluate_model(task, predict, model, splits, rules, background, live)


def _choose_split(folder: Path, splits: Mapping[str, Any], wanted: str | None) -> str:
    for name in [wanted] if wanted else ["valid", "test", "train"]:
        if name in splits:
            return name
    choices = f"Choose from: {', '.join(splits)}." if splits else "Add some labelled images."
    raise DatasetError(f"{folder} has no {wanted or 'labelled'} split to score. {choices}")


def judge_with_live(
    model: Model, listing: Path, name: str, emit: Listener = ignore
) -> LiveVerdicts | None:
    """Return a version's verdicts on a split of a dataset.json, and with valid on test too."""
    task = find_recipe(model.folder.manifest.recipe).task
    if not (isinstance(task, ImageTask) and isinstance(model, ImageModel) and model.version):
        return None
    emit(Notice(message=f"Judging the same parts with version {model.version}, which is live."))
    verdicts = []
    try:
        splits = task.read_splits(listing)
        for split in filter(None, map(splits.get, [name, "test"] if name == "valid" else [name])):
            parts = task.parts(model, split, task.predict_unseen(model, split), measure_frames)
            verdicts.append(parts.verdicts(task.point_for(model, split)))
    except (InputError, ModelError, SettingsError) as error:
        emit(Warned(message=f"Version {model.version} cannot be scored on this dataset: {error}"))
        return None
    return LiveVerdicts(model.version, Verdicts.joined(verdicts))


def evaluate_model(
    task: Task,
    predict: Callable[[Any, Any], Any],
    model: Model,
    splits: Mapping[str, Any],
    rules: GateRules,
    background: Background,
    live: LiveVerdicts | None = None,
) -> Evaluation:
    """Score the model on the background's split, and with valid on test too, at its thresholds."""
    name = background.split
    predictions, speed = predict_timed(predict, model, splits[name], task.unit)
    test = None
    if name == "valid" and "test" in splits:
        test = splits["test"], predict(model, splits["test"])
    assessment = task.assess(Evidence(model, splits[name], predictions, rules, test, name=name))
    background = replace(background, speed=speed, lineage=model.folder.manifest.lineage)
    return conclude(assessment, decide(assessment, rules), background, model.folder.path, live)


def conclude(
    assessment: Assessment,
    decision: Decision,
    background: Background,
    folder: Path,
    live: LiveVerdicts | None,
) -> Evaluation:
    """Render the report, and add its conclusion to the metrics."""
    conclusion = replace(
        conclusion_of(assessment, decision),
        rates=rate_rows(assessment.verdicts, live.verdicts if live else None),
        live_version=live.version if live else None,
    )
    summary = assessment.summary
    page = render(background, conclusion, summary, assessment.sections, assessment.mistakes)
    if conclusion.reasons or conclusion.notes or conclusion.rates:
        summary.values["verdict"] = str(conclusion)
    return Evaluation(assessment, decision, conclusion, page, folder)


@dataclass(frozen=True)
class Baseline:
    title: str
    scores: Scores
    predictions: Any  # None if they are another task's, which this one cannot read.
    verdicts: Verdicts | None = None  # On valid and test.


def score_untuned(active: ActiveRun, manifest: Manifest) -> Baseline:
    """Score the untuned model, with the run's own classes, prompts and choice of precision."""
    folder, exported = export_untuned_like(active, active.emit)
    manifest = replace(manifest, hashes=exported.artifacts)
    return _score(active, "the untuned model", ModelFolder(folder, manifest))


def score_current(
    active: ActiveRun, registry: Registry, number: int
) -> tuple[CurrentModel, Baseline | None]:
    """Score the live model on this run's splits. If that fails, warn, and give no baseline."""
    record = registry.record(number)
    baseline = folder = None
    then = record.verdict.candidate if record else None
    current = CurrentModel(version=number, when_promoted=then, now=None)
    current.is_pinned = bool(record and record.pinned_from)
    try:
        folder = ModelFolder.open(registry.path(number))
        fingerprint = folder.manifest.lineage.get("dataset_fingerprint")
        current.has_the_same_data = fingerprint == active.run.job().dataset_fingerprint
        current.other_settings = _other_settings(folder.manifest, active.run.job())
        weights = active.manifest and active.manifest.weights_sha256
        current.has_the_same_weights = folder.manifest.weights_sha256 == weights
        current.has_other_goals = goals.recorded(folder.manifest) != goals.goals_of(active.rules)
        baseline = _score(active, f"the current model (version {number})", folder, judges=True)
        current.now = baseline.scores
    except NewerFormat:
        raise
    except (InputError, ModelError, SettingsError) as error:
        current.is_damaged = not folder
        active.emit(Warned(message=f"Version {number} cannot be scored on this dataset: {error}"))
    return current, baseline


def _other_settings(theirs: Manifest, job: Job) -> list[str]:
    if theirs.recipe != job.recipe:
        return [f"the model was {theirs.recipe} and is now {job.recipe}"]
    params = theirs.lineage.get("params")
    return differences(essential(params), job.params_in_effect) if isinstance(params, dict) else []


def _score(active: ActiveRun, title: str, folder: ModelFolder, judges: bool = False) -> Baseline:
    """Score the model on valid. If it `judges`, also give its verdicts on valid and test."""
    active.emit(Notice(message=f"Scoring {title} on this validation split."))
    name = folder.manifest.recipe
    recipe = active.recipe if name == active.recipe.name else find_recipe(name)
    task = recipe.task
    is_ours = task is active.task
    splits = active.splits if is_ours else task.read_splits(active.path(files.DATASET))
    model = active.load(recipe, folder)
    predictions = active.predict(task, model, splits["valid"]).predictions
    scores = Scores.of(task.score(splits["valid"], predictions))
    scores.has_masks = bool(folder.manifest.fields.get("masks"))
    verdicts = []
    if judges and isinstance(task, ImageTask):
        for split in filter(None, map(splits.get, ("valid", "test"))):
            found = active.predict(task, model, split).predictions
            parts = task.parts(model, split, found, active.frames_of)
            verdicts.append(parts.verdicts(task.point_for(model, split)))
    joined = Verdicts.joined(verdicts) if verdicts else None
    return Baseline(title, scores, predictions if is_ours else None, joined)
