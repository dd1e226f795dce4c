"""One dataset of a home, with its settings and runs."""

import uuid
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from coach_pipeline.contract import files
from coach_pipeline.contract.atomic import write_text
from coach_pipeline.contract.errors import ModelError, SettingsError
from coach_pipeline.contract.events import Event, Notice
from coach_pipeline.contract.job import Job
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.contract.params import Params
from coach_pipeline.contract.stored import Stored
from coach_pipeline.execution import device_queue
from coach_pipeline.execution.context import Placement, RunContext
from coach_pipeline.execution.protocols import Dataset
from coach_pipeline.execution.run_folder import Run, describe_work, work_key
from coach_pipeline.execution.slots import Slot
from coach_pipeline.home.layout import LATEST, Home
from coach_pipeline.home.settings import (
    Layer,
    how_to_read,
    merge_params,
    merge_settings,
    read_layer,
)
from coach_pipeline.pipeline import steps
from coach_pipeline.pipeline.plan import make_plan, warm_start
from coach_pipeline.recipes.catalogue import Recipe, find_recipe
from coach_pipeline.recipes.extras import ReadsImages
from coach_pipeline.reporting.curves import Curves
from coach_pipeline.reporting.summary import Summary


class Speed(Stored):
    """`speed.json`: how inference on the validation split went, for the report."""

    values: dict[str, bool | int | float | str | None]


class Project:
    def __init__(
        self, home: Home, name: str, overrides: Mapping[str, Any], folder: Path | None = None
    ) -> None:
        """`folder` is for a dataset that need not be in the home."""
        self.name, self.home, self.registry = name, home, home.registry(name)
        self.folder = folder or home.dataset(name)
        self._runs = home.runs(name).resolve()
        self._layers = [
            home.layer(),
            read_layer(self.folder),
            Layer("Run config", overrides),
        ]
        self.settings = merge_settings(self._layers)
        self._resumed = self._adopt_last_run() if self.settings.resume else None

    @cached_property
    def recipe(self) -> Recipe:
        try:
            return find_recipe(self.settings.model)
        except SettingsError as error:
            origin = next(layer.origin for layer in self._layers[::-1] if "model" in layer.values)
            raise SettingsError(f"{origin}: {error}") from None

    def params(self) -> Params:
        return merge_params(self._layers, self.recipe.params_type)

    def read_dataset(self, report: Callable[[Event], None] = lambda event: None) -> Dataset:
        if isinstance(self.recipe, ReadsImages):
            how = how_to_read(self._layers, self.recipe.params_type, report)
            return self.recipe.read_images(self.folder, how)
        return self.recipe.read_dataset(self.folder)

    def train(
        self, interrupted_id: str | None, on_start: Callable[[Run], None]
    ) -> Generator[Event, None, Run]:
        """`interrupted_id` names the run of an earlier try, which even `retrain` goes on with."""
        params = self.params()
        context = replace(
            self.context, run_dir=self._resumed.folder if self._resumed else self._runs
        )
        plan = yield from make_plan(self.recipe, self.read_dataset(), context, params)
        with ExitStack() as turn:
            # First, since the run ahead may be doing this very work.
            yield from self.acquire_device(turn, "training")
            run = self._resumed or self._run_doing(plan.job, interrupted_id)
            if run and not plan.initial_weights:
                plan = plan.starting_from(None, run.job().initial_sha256)
            elif not run and self._starts_from_current(plan.job) and self.registry.current.exists():
                plan = yield from warm_start(plan, Run(self.registry.current.resolve()), params)
            run = run or self._new_run()
            on_start(run)
            own = ", with the parameters that it began with" if self._resumed else ""
            yield Notice(message=f"Run {run.folder.name}{own}.")
            yield from steps.train(plan, run)
        write_text(run.folder / files.CURVES, Curves(run.events()).svg())
        write_text(self._runs / LATEST, run.folder.name + "\n")
        return run

    def find_run(self, run_id: str | None) -> Run:
        """That run, or else the one that training last ended with."""
        folder = self._runs / Path(run_id or self.home.latest(self.name) or "").name
        if not (folder / files.JOB).is_file():
            raise ModelError(f"{self.name} has no run in {folder}. Materialise training_run first.")
        return Run(folder)

    def export(self, run: Run) -> Generator[Event, None, Manifest]:
        with ExitStack() as turn:
            yield from self.acquire_device(turn, "export")
            return (yield from steps.export(find_recipe(run.job().recipe), run, self.context))

    def predict_validation(self, run: Run) -> Generator[Event, None, Summary]:
        recipe = find_recipe(run.job().recipe)
        with ExitStack() as turn:
            yield from self.acquire_device(turn, "inference")
            with run.locked():
                summary = recipe.predict_validation(run.folder, self.settings.device)
                facts = {k: v for k, v in summary.values.items() if not isinstance(v, Path)}
                Speed(values=facts).write(run.folder / files.SPEED)
        return summary

    @property
    def context(self) -> RunContext:
        placement = self.settings.model_dump(include=set(Placement.model_fields))
        if (slot := Slot.current()) and slot.gpu is not None and placement["gpus"]:
            placement["gpus"] = str(slot.gpu)
        return RunContext(self._runs, cache_dir=self.home.cache, **placement)

    def acquire_device(self, until: ExitStack, work: str) -> Generator[Event, None, None]:
        return device_queue.acquire_device(until, self.context, f"{work} for {self.name}")

    def _starts_from_current(self, job: Job) -> bool:
        return self.settings.start_from == "current" and not job.initial_sha256

    def _adopt_last_run(self) -> Run:
        """Its model and parameters take the place of those in the files."""
        if not (run := self.home.last_started(self.name)):
            raise SettingsError(f"{self._runs} holds no run to resume. Train without `resume`.")
        job = run.job()
        own = {"model": job.recipe, "processes": job.processes, "params": job.params}
        *stored, overrides = self._layers
        if (model := overrides.values.get("model", job.recipe)) != job.recipe:
            raise SettingsError(
                f"{run.folder} is a run of {job.recipe}, not {model}. Train without `resume`."
            )
        self._layers = [Layer(layer.origin, {**layer.values, "params": {}}) for layer in stored]
        self._layers += [Layer(str(run.folder / files.JOB), own), overrides]
        self.settings = merge_settings(self._layers)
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
                if key(run.job().model_copy(update=ignored)) == key(job) and not run.was_steered:
                    return run
            except ModelError:
                continue  # A damaged run is no reason not to make a new one.
        return None

    def _new_run(self) -> Run:
        return Run(self._runs / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")
