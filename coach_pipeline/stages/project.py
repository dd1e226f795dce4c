"""One dataset of a home, with its settings and runs."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from coach_pipeline.contract.events import Listener, Notice, ignore
from coach_pipeline.contract.job import Job
from coach_pipeline.contract.params import BaseParams
from coach_pipeline.contract.recipes.patches import PatchParams
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.index.listing import UNLABELLED_FOLDERS, list_files
from coach_pipeline.datasets.index.tree import name_of, suffix_of, without_suffix
from coach_pipeline.datasets.label_sets import LabelSet
from coach_pipeline.datasets.layouts import Layout, find_layout
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.home import goals
from coach_pipeline.home.layout import LATEST, Home
from coach_pipeline.home.model_choice import ModelChoice, choose_model
from coach_pipeline.home.settings import (
    Layer,
    Settings,
    merge_params,
    merge_settings,
    read_options,
)
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.recipes.catalogue import AUTO, find_recipe
from coach_pipeline.reporting.summary import Summary
from coach_pipeline.stages import training
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.tasks.base import Dataset, Task, problems_of
from coach_pipeline.tasks.labelled_dataset import ImageDataset, label_facts
from coach_pipeline.tasks.rules.fields import as_fields
from coach_pipeline.training.context import Placement, RunContext, Slot
from coach_pipeline.training.device_queue import acquire_device
from coach_pipeline.training.migrations import as_if_keyed
from coach_pipeline.training.run_folder import Run, describe_work, work_key
from coach_pipeline.training.runners import DefaultRunner, Runner
from coach_runtime import files
from coach_runtime.errors import ModelError, SettingsError, unknown_name
from coach_runtime.images.decoding import IMAGE_SUFFIXES
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import write_text
from coach_runtime.verdicts.rules import Rules


class Project:
    def __init__(
        self,
        home: Home,
        name: str,
        overrides: Mapping[str, Any],
        folder: Path | None = None,
        goals_from: Manifest | None = None,
    ) -> None:
        """`folder` is for a dataset that need not be in the home.

        Goals and rules carry over from `goals_from`, or else from the live model.
        """
        self.name = name
        self.home = home
        self.registry = home.registry(name)
        self.folder = folder or home.dataset(name)
        self.emit: Listener = ignore
        self.runner: Runner = DefaultRunner()
        self.placement: dict[str, Any] = {}  # The runner's own settings, in place of the files'.
        self.explains_choice = True  # Of a model, which is only noise where nothing is trained.
        self._runs = home.runs(name).resolve()
        self._live = self.registry.live_manifest()
        stored = home.layers(self.folder)
        self._goals_in_files = goals.goals_of(merge_settings(stored))
        given = Layer("Run config", overrides)
        self._carried = goals.carried_layer(goals_from or self._live, stored, given)
        self.layers = [*stored, self._carried, given]
        self.settings = merge_settings(self.layers)
        self._resumed = self._adopt_last_run() if self.settings.resume else None
        self._active: ActiveRun | None = None

    @cached_property
    def _choice(self) -> ModelChoice:
        return self.choose_model(self._live)

    def choose_model(self, live: Manifest | None) -> ModelChoice:
        """Choose the recipe for the labels as they now are, beside that live model."""
        return choose_model(self.layers, self._find_layout, live.recipe if live else None)

    def _find_layout(self) -> Layout:
        return find_layout(self.folder, self.settings, self.home.labels(self.name).in_use())

    @property
    def recipe(self) -> AnyRecipe:
        return self._choice.recipe

    def params(self, emit: Listener = ignore) -> BaseParams:
        params = merge_params(self.layers, self.recipe.params_type, self.recipe.name, emit)
        rules = self.settings.rules
        has_fixed_regions = (rules.region or rules.regions) and not rules.reference
        has_crop = "crop" in params.model_fields_set
        if has_fixed_regions and isinstance(params, PatchParams) and not has_crop:
            bounds = Rules.parse(as_fields(rules)).bounds
            return params.model_copy(update={"crop": [round(corner) for corner in bounds]})
        return params

    def reading(self) -> ReadOptions:
        options = read_options(self.settings, self.params(), self.emit)
        return self.home.with_history(self.name, options)

    @cached_property
    def dataset(self) -> Dataset:
        if self._choice.note and self.explains_choice:
            self.emit(Notice(message=self._choice.note))
        if self._carried.values and self.explains_choice:
            self.emit(Notice(message=goals.describe(self._carried)))
        dataset = self.recipe.task.read_dataset(self.folder, self.reading())
        if self.settings.rules.given:
            self.recipe.task.check_rules(dataset, self.settings.rules)
        return dataset

    def warnings(self, summary: Summary) -> list[str]:
        """Return the first of each kind of problem, and what the model will lack."""
        dataset = self.dataset
        warnings = [sentence for layer in self.layers for sentence in layer.ignored]
        problems = problems_of(dataset)
        if problems is None:
            warnings += summary.warnings
        for _, (first, *rest) in groupby(problems or (), lambda problem: problem.code):
            more = f" There are {len(rest):,} more: see `coach check`." if rest else ""
            warnings.append(f"{first}{more}")
        facts = label_facts(dataset.labels) if isinstance(dataset, ImageDataset) else {}
        added = self.home.labels(self.name).sets()
        return warnings + before_training(self.recipe, self.settings, facts, self.folder, added)

    def train(
        self, interrupted_id: str | None = None, on_start: Callable[[Run], None] = lambda run: None
    ) -> Run:
        """Train, or find the work done. Even `retrain` goes on with the run `interrupted_id`."""
        params = self.params(self.emit)
        folder = self._resumed.folder if self._resumed else self._runs
        context = replace(self.context, run_dir=folder)
        plan = training.make_plan(self.recipe, self.dataset, context, params, self.emit)
        # First, since the run ahead may be doing this very work.
        with acquire_device(context, f"training for {self.name}", self.emit):
            run = self._resumed or self._run_doing(plan.job, interrupted_id)
            if run and not plan.initial_weights:
                plan = plan.starting_from(None, run.job().initial_sha256)
            elif not run and self._starts_from_current(plan.job) and self.registry.current.exists():
                current = Run(self.registry.current.resolve())
                plan = training.warm_start(plan, current, params, self.emit)
            new_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
            run = run or Run(self._runs / new_id)
            on_start(run)
            own = ", with the parameters that it began with" if self._resumed else ""
            self.emit(Notice(message=f"Run {run.folder.name}{own}."))
            training.train(self.activate(run, self.recipe), plan)
        write_text(self._runs / LATEST, run.folder.name + "\n")
        return run

    def find_run(self, run_id: str | None = None) -> Run:
        """Return that run, or else the one that training last ended with."""
        run_id = run_id or self.home.latest(self.name)
        run = Run(self._runs / Path(run_id or "").name)
        if not run.has(files.JOB):
            raise ModelError(
                f"{self.name} has no run in {run.folder}. Materialise training_run first."
            )
        return run

    def activate(self, run: Run, recipe: AnyRecipe | None = None) -> ActiveRun:
        """Prepare a run for the stages. Each call shares what the earlier ones loaded."""
        if not (self._active and self._active.run == run):
            self._active = ActiveRun(
                run,
                recipe or find_recipe(run.job().recipe),
                self.context,
                self.settings,
                self.registry,
                self.name,
                self.emit,
                runner=self.runner,
                compares=self.settings.compare or self.settings.promote,
                goals_in_files=self._goals_in_files,
            )
        self._active.emit = self.emit
        return self._active

    @property
    def context(self) -> RunContext:
        placement = self.settings.model_dump(include=set(Placement.model_fields)) | self.placement
        slot = Slot.current()
        if slot and slot.gpu is not None and placement["gpus"]:
            placement["gpus"] = str(slot.gpu)
        return RunContext(self._runs, cache_dir=self.home.cache, **placement)

    def _starts_from_current(self, job: Job) -> bool:
        return self.settings.start_from == "current" and not job.initial_sha256

    def _adopt_last_run(self) -> Run:
        """Put the last run's model and parameters in place of those in the files."""
        run = self.home.last_started(self.name)
        if not run:
            raise SettingsError(f"{self._runs} holds no run to resume. Train without `resume`.")
        job = run.job()
        own = {"model": job.recipe, "processes": job.processes, "params": job.params}
        *stored, overrides = self.layers
        model = overrides.values.get("model", AUTO)
        if model not in (AUTO, job.recipe):
            raise SettingsError(
                f"{run.folder} is a run of {job.recipe}, not {model}. Train without `resume`."
            )
        self.layers = [
            replace(layer, values={**layer.values, "params": {}, "model_params": {}})
            for layer in stored
        ]
        self.layers += [
            Layer(str(run.folder / files.JOB), own),
            overrides,
            Layer("resume", {"model": job.recipe}),
        ]
        self.settings = merge_settings(self.layers)
        return run

    def _run_doing(self, job: Job, interrupted_id: str | None) -> Run | None:
        # Or else each promotion would make the work new, and it would be trained for ever.
        ignored = {"initial_sha256": None} if self._starts_from_current(job) else {}
        for run in reversed(self.home.all_runs(self.name)):
            is_retried = run.folder.name == interrupted_id and not run.has(files.TRAINING)
            if self.settings.retrain and not is_retried:
                continue
            # Another worker may have built the image itself, or have another device.
            key = describe_work if is_retried else work_key
            try:
                theirs = as_if_keyed(run.job(), job, run.is_stopped).model_copy(update=ignored)
                if key(theirs) == key(job) and not run.was_steered:
                    return run
            except ModelError:
                continue  # A damaged run is no reason not to make a new one.
        return None


def setting_problems(
    task: Task,
    layers: Sequence[Layer],
    classes: list[str],
    folder: Path,
    read_dataset: Callable[[], Dataset],
) -> Problems:
    """Return what training would say of the rules and goals, for a dataset with these classes."""
    problems = Problems()
    settings = merge_settings(layers)
    if settings.rules.given:
        try:
            task.check_rules(read_dataset(), settings.rules)
        except SettingsError as error:
            origin = next(layer.origin for layer in layers[::-1] if "rules" in layer.values)
            problems.error("bad-rules", origin, str(error))
    for name in sorted(settings.goals.keys() - set(classes)):
        message = f"In `goals`: {unknown_name('class', name, classes)}"
        problems.warn("unknown-class", folder, message)
    return problems


def before_training(
    recipe: AnyRecipe,
    settings: Settings,
    facts: Mapping[str, Any],
    dataset: Path,
    added: Sequence[LabelSet],
) -> list[str]:
    """Say what the model will lack. `facts` are those that `coach check` gives."""
    advice = _unused_corrections(dataset, added)
    if facts.get("has_masks") and not recipe.has_masks:
        advice.append(f"The labels have masks, but {recipe.name} will give none.")
    if facts.get("has_good_parts") is False and not settings.rules.given:
        advice.append(
            "Every validation image has a label, so the rate of false rejects will not be known. "
            "Add good parts, in a folder named good, or say in `rules` what makes a part faulty."
        )
    return advice


def unlabelled_folders(dataset: Path) -> list[Path]:
    """Find the folders of unlabelled images, also below a folder that wraps the dataset."""
    folders = (*dataset.glob("*/"), *dataset.glob("*/*/"))
    return [folder for folder in folders if folder.name.lower() in UNLABELLED_FOLDERS]


def _unused_corrections(dataset: Path, added: Sequence[LabelSet]) -> list[str]:
    """Point out label files among the unlabelled images that changed since they were added."""
    advice = []
    for folder in unlabelled_folders(dataset):
        stamps = list_files(folder)
        stems = {without_suffix(name_of(f)) for f in stamps if suffix_of(f) in IMAGE_SUFFIXES}
        times = [
            s.added.time for s in added if Path(s.source).resolve().is_relative_to(folder.resolve())
        ]
        since = max(times).timestamp() * 1e9 if times else 0
        for file, (_, written, _) in sorted(stamps.items()):
            name = name_of(file)
            is_yolo = suffix_of(file) == ".txt" and without_suffix(name) in stems
            is_labels = is_yolo or suffix_of(file) in (".json", ".xml")
            if is_labels and written > since and not name.startswith("."):
                advice.append(
                    f"{folder / file} looks like labels, but nothing in {folder.name}/ is trained "
                    f"on. To use them, run: coach labels add NAME {folder}"
                )
                break
    return advice
