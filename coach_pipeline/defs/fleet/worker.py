"""A Celery worker that gives each step a slot, and stops it when its run no longer wants it."""

import gc
import json
import os
import signal
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from billiard.process import current_process
from celery import Celery, Task, signals
from dagster_celery.config import dict_wrapper
from dagster_celery.make_app import make_app
from dagster_celery.tasks import create_task

from coach_pipeline.defs import runs
from coach_pipeline.defs.fleet.services import CPU, DEFAULT, WORKER_VARIABLE, Services
from coach_pipeline.home.layout import Home
from coach_pipeline.locks import is_held
from coach_pipeline.training.context import Slot
from coach_runtime.console import say
from coach_runtime.errors import Interrupted

SETTINGS = {
    # A worker takes a step only when it has a free slot, and acknowledges it at once. So none
    # waits behind a long training, and none is delivered twice for lasting over an hour.
    "worker_disable_prefetch": True,
    "worker_prefetch_multiplier": 1,
    "broker_transport_options": {"visibility_timeout": 120},
    "broker_connection_max_retries": None,
    "result_backend_always_retry": True,
    "result_expires": 3600,
    "worker_proc_alive_timeout": 60,
    "worker_hijack_root_logger": False,
    "worker_redirect_stdouts": False,
    "task_default_queue": "dagster",
}
_POLL_SECONDS = 1
_STEPS_IN_A_PROCESS = 50


def celery_app(services: Services) -> Celery:
    config = dict_wrapper(dict(SETTINGS))
    return make_app({"broker": services.redis, "backend": services.redis, "config_source": config})


def count_slots(services: Services) -> Counter[str]:
    """Count each queue's slots, on the workers that answer within a second."""
    with celery_app(services) as app:
        workers = app.control.inspect(timeout=1)
        queues = workers.active_queues() or {}
        stats = workers.stats() or {}
    slots = Counter[str]()
    for name in queues.keys() & stats.keys():
        for queue in queues[name]:
            slots[queue["name"]] += stats[name]["pool"]["max-concurrency"]
    return slots


class ClaimedStep(Task):  # type: ignore[misc]
    def __call__(self, **kwargs: Any) -> Any:
        home = Home()
        request = self.request
        run_id = kwargs["execute_step_args_packed"]["pipeline_run_id"]
        # All that it takes to send the step again, should this worker be lost.
        task = {"worker": request.hostname, "task_id": request.id, "kwargs": kwargs, "priority": 0}
        task["queue"] = request.delivery_info["routing_key"].partition(".")[0]
        with (
            runs.claimed(runs.of_steps(home) / f"{run_id}.{request.id}", json.dumps(task)),
            _while_wanted(home, run_id),
        ):
            return self.run(**kwargs)


@contextmanager
def _while_wanted(home: Home, run_id: str) -> Iterator[None]:
    """Interrupt the block as Ctrl-C would, once the run's own process has ended."""
    claim = runs.of_runs(home) / run_id
    done = threading.Event()
    unwanted = Interrupted(f"Run {run_id[:8]} has ended, or does not share {home.folder}.")

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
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


def work(services: Services, name: str, wanted: Sequence[str], slots: Sequence[Slot]) -> None:
    """Take steps until SIGTERM or SIGINT. Those under way then go to other workers."""
    os.environ[WORKER_VARIABLE] = name
    app = celery_app(services)
    create_task(app, base=ClaimedStep, throws=(Interrupted,))

    def enter_slot(**_: object) -> None:
        os.setpgid(0, 0)  # Or a terminal's Ctrl-C would fail the step before it can be handed on.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        slots[current_process().index].enter()

    def on_ready(**_: object) -> None:
        # Celery would wait for the steps. They die with this process, which frees their claims.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: os._exit(0))
        gpus = [str(slot.gpu) for slot in slots if slot.gpu is not None]
        where = f"GPU {', '.join(gpus)}" if gpus else "the CPU"
        say(f"{name} takes {' and '.join(wanted)} steps, {len(slots)} at a time, on {where}.")

    signals.worker_process_init.connect(enter_slot)
    signals.worker_ready.connect(on_ready)
    gc.freeze()  # So that a step's process neither copies nor searches all that is imported.
    app.Worker(
        hostname=name,
        queues=[*wanted, *([DEFAULT] if CPU in wanted else [])],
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
