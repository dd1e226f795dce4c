"""The pipeline from Python, with no Dagster."""

import asyncio
import os
import queue
import sys
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from coach_pipeline.contract.events import Event, Listener, ignore
from coach_pipeline.contract.params import BaseParams
from coach_pipeline.home import goals
from coach_pipeline.home.gate import GateRules
from coach_pipeline.home.registry import Registry
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.stages import training
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.stages.evaluation import Evaluation, evaluate
from coach_pipeline.stages.export import export
from coach_pipeline.stages.predictions import predict
from coach_pipeline.stages.promotion import Promotion, promote
from coach_pipeline.tasks.base import Dataset
from coach_pipeline.training import device_queue
from coach_pipeline.training.context import RunContext
from coach_pipeline.training.run_folder import Run


class EventStream:
    """For `for` or `async for`. The work lasts only as long as the loop does."""

    def __init__(self, work: Callable[[Listener, threading.Event], None]) -> None:
        """`work` takes a listener, and a flag that tells it to stop."""
        self._work = work

    def __iter__(self) -> Iterator[Event]:
        # The loop holds the only reference, so leaving it closes the generator at once.
        return self._events(threading.Event())

    async def __aiter__(self) -> AsyncIterator[Event]:
        stop = threading.Event()
        events = self._events(stop)
        worker = ThreadPoolExecutor(1)  # One thread, so that `close` waits for a pending `next`.
        try:
            while event := await asyncio.wrap_future(worker.submit(next, events, None)):
                yield event
        finally:
            stop.set()
            closed = worker.submit(events.close)
            worker.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))

    def _events(self, stop: threading.Event) -> Generator[Event, None, None]:
        items = queue.SimpleQueue[Event | BaseException | None]()
        wanted = threading.Semaphore(0)
        caller = device_queue.holder()

        def emit(event: Event) -> None:
            if not stop.is_set():
                items.put(event)
                wanted.acquire()
            if stop.is_set():
                raise GeneratorExit

        def work() -> None:
            device_queue.on_behalf_of.set(caller)
            try:
                self._work(emit, stop)
            except BaseException as error:
                items.put(error)
            else:
                items.put(None)

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        try:
            for item in iter(items.get, None):
                if isinstance(item, BaseException):
                    raise item
                yield item
                wanted.release()
        finally:
            stop.set()
            wanted.release()
            if not sys.is_finalizing():  # Then it cannot run, and the lifeline ends the trainer.
                thread.join()


Folder = str | os.PathLike[str]


class Trainer:
    _recipe: AnyRecipe | None = None  # The last one trained, which need not be registered.

    def __init__(self, **settings: Any) -> None:
        """The settings are coach.yaml's for evaluation and the gate, such as `goal`."""
        self._rules = GateRules(**settings)

    def train(
        self,
        recipe: AnyRecipe,
        dataset: Dataset,
        context: RunContext,
        params: BaseParams | None = None,
    ) -> EventStream:
        """Train and export as the events are consumed. At their end, the run folder is a model.

        A run that was stopped goes on from its checkpoint. A failure raises a CoachError.
        """
        self._recipe = recipe

        def work(emit: Listener, stop: threading.Event) -> None:
            if self._rules.rules.given:
                recipe.task.check_rules(dataset, self._rules.rules)
            plan = training.make_plan(
                recipe, dataset, context, params or recipe.params_type(), emit
            )
            active = self._activate(context, recipe)
            active.emit = emit
            active.stop = stop
            active.compares = False
            with active.run.locked():
                pass  # A folder that is taken is refused now, not after a wait for the device.
            with active.working_on("training"):
                training.train(active, plan)
                has_a_goal = not self._rules.model_fields_set.isdisjoint(goals.LASTING)
                manifest = export(active, keeps_thresholds=not has_a_goal)
                if "thresholds" in manifest.fields:  # Then valid has been inferred already.
                    predict(active, manifest)

        return EventStream(work)

    def evaluate(self, context: RunContext, registry: Folder | None = None) -> Evaluation:
        """Score the run's model and write its report, beside the registry's current model."""
        known = Registry(Path(registry).absolute()) if registry else None
        return evaluate(self._activate(context, registry=known))

    def promote(
        self,
        context: RunContext,
        registry: Folder,
        *,
        force: bool = False,
        reason: str | None = None,
    ) -> Promotion:
        """Make the run's model `current` in that folder, if it passes the gate."""
        known = Registry(Path(registry).absolute())
        return promote(self._activate(context, registry=known), known, force, reason)

    def _activate(
        self, context: RunContext, recipe: AnyRecipe | None = None, registry: Registry | None = None
    ) -> ActiveRun:
        run = Run(Path(context.run_dir).resolve())
        if not recipe:
            name = run.record().job.recipe
            recipe = (
                self._recipe if self._recipe and self._recipe.name == name else find_recipe(name)
            )
        # Goals and rules last: the live model's, then the run's own, then this trainer's.
        settings = dict[str, Any]()
        live = registry.live_manifest() if registry else None
        for manifest in filter(None, (live, run.manifest())):
            settings |= goals.recorded(manifest)
        rules = GateRules(**settings | self._rules.model_dump(exclude_unset=True))
        name = run.folder.name
        compares = self._rules.compare
        return ActiveRun(run, recipe, context, rules, registry, name, ignore, compares=compares)
