"""A Celery worker that gives each step a slot, and stops it when its run no longer wants it."""

import gc
import json
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from billiard.process import current_process
from celery import Task, signals
from dagster_celery.tasks import create_task

from coach_pipeline.defs import claims
from coach_pipeline.defs.fleet import queues
from coach_pipeline.defs.fleet.broker import celery_app
from coach_pipeline.defs.fleet.services import Services
from coach_pipeline.home.layout import Home
from coach_pipeline.locks import is_held
from coach_pipeline.training.context import Slot
from coach_runtime.errors import Interrupted

_LOOK_SECONDS = 1
_STEPS_IN_A_PROCESS = 50


class ClaimedStep(Task):  # type: ignore[misc]
    def __call__(self, **kwargs: Any) -> Any:
        home, request = Home(), self.request
        run_id, worker = kwargs["execute_step_args_packed"]["pipeline_run_id"], request.hostname
        # All that it takes to send the step again, should this worker be lost.
        task = {"worker": worker, "task_id": request.id, "kwargs": kwargs, "priority": 0}
        task["queue"] = request.delivery_info["routing_key"].partition(".")[0]
        with (
            claims.claimed(claims.of_steps(home) / f"{run_id}.{request.id}", json.dumps(task)),
            _while_wanted(home, run_id),
        ):
            return self.run(**kwargs)


@contextmanager
def _while_wanted(home: Home, run_id: str) -> Iterator[None]:
    """Interrupts the block as Ctrl-C would, once the run's own process has ended."""
    claim, done = claims.of_runs(home) / run_id, threading.Event()
    unwanted = Interrupted(f"Run {run_id[:8]} has ended, or does not share {home.folder}.")

    def watch() -> None:
        while not done.wait(_LOOK_SECONDS):
            if not is_held(claim):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                return

    if not is_held(claim):
        raise unwanted
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except BaseException as error:
        if is_held(claim) and isinstance(error, Exception):
            raise
        raise unwanted from None
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        done.set()


def work(
    services: Services,
    name: str,
    wanted: Sequence[str],
    slots: Sequence[Slot],
    on_ready: Callable[[], None],
) -> None:
    """Until SIGTERM or SIGINT. Trainers then save a checkpoint, and their steps go to others."""
    os.environ[queues.WORKER_VARIABLE] = name
    app = celery_app(services)
    create_task(app, base=ClaimedStep, throws=(Interrupted,))

    def enter_slot(**_: object) -> None:
        os.setpgid(0, 0)  # Or a terminal's Ctrl-C would fail the step before it can be handed on.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        slots[current_process().index].enter()

    def be_ready(**_: object) -> None:
        # Celery would wait for the steps. They die with this process, which frees their claims.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: os._exit(0))
        on_ready()

    signals.worker_process_init.connect(enter_slot)
    signals.worker_ready.connect(be_ready)
    gc.freeze()  # So that a step's process neither copies nor searches all that is imported.
    app.Worker(
        hostname=name,
        queues=[*wanted, *([queues.DEFAULT] if queues.CPU in wanted else [])],
        concurrency=len(slots),
        pool="prefork",
        # Only a process's end gives all its GPU memory back, and that idles the slot for seconds.
        max_tasks_per_child=1 if slots[0].gpu is not None else _STEPS_IN_A_PROCESS,
        loglevel="WARNING",
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()
