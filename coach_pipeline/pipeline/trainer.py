"""Training from Python, with no Dagster."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from coach_pipeline.contract import files
from coach_pipeline.contract.events import Event, Notice
from coach_pipeline.contract.params import Params
from coach_pipeline.execution.context import RunContext
from coach_pipeline.execution.device_queue import acquire_device
from coach_pipeline.execution.protocols import ChoosesThresholds, Dataset, Trainable
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.pipeline import steps
from coach_pipeline.pipeline.plan import make_plan


class Events:
    """A run's events, for `for` or `async for`. The run lasts only as long as the loop does."""

    def __init__(self, start: Callable[[threading.Event], Generator[Event, None, None]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Event]:
        # The loop holds the only reference, so leaving it closes the generator at once.
        return self._start(threading.Event())

    async def __aiter__(self) -> AsyncIterator[Event]:
        stop = threading.Event()
        events = self._start(stop)
        worker = ThreadPoolExecutor(1)  # One thread, so that `close` waits for a pending `next`.
        try:
            while event := await asyncio.wrap_future(worker.submit(next, events, None)):
                yield event
        finally:
            stop.set()
            closed = worker.submit(events.close)
            worker.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))


class Trainer:
    def train(
        self,
        recipe: Trainable,
        dataset: Dataset,
        context: RunContext,
        params: Params | None = None,
    ) -> Events:
        """Train and export as the events are consumed. At their end, the run folder is a model.

        A run that was stopped goes on from its checkpoint. A failure raises a CoachError.
        """

        def start(stop: threading.Event) -> Generator[Event, None, None]:
            run = Run(Path(context.run_dir).resolve())
            plan = yield from make_plan(recipe, dataset, context, params or recipe.params_type())
            with run.locked():
                pass  # A folder that is taken is refused now, not after a wait for the device.
            with ExitStack() as turn:
                yield from acquire_device(turn, context, f"training in {run.folder}", stop)
                yield from steps.train(plan, run, stop)
                yield from steps.export(recipe, run, context, stop)
                if isinstance(recipe, ChoosesThresholds) and not run.has(files.METRICS):
                    yield Notice(message="Choosing thresholds.")
                    with run.locked():
                        recipe.choose_thresholds(run.folder, context.device)

        return Events(start)
