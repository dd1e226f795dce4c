"""dagster-celery's executor, with the two things that it lacks: cancelling, and lost workers.

A run holds a claim for as long as it wants its steps, and each step holds one while it works.
"""

import json
import logging
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import dagster as dg
from dagster._core.execution.retries import RetryMode
from dagster_celery.config import TASK_EXECUTE_PLAN_NAME
from dagster_celery.executor import CeleryExecutor

from coach_pipeline.defs import runs
from coach_pipeline.defs.fleet.services import Services
from coach_pipeline.defs.fleet.storage import require_postgres
from coach_pipeline.defs.fleet.worker import SETTINGS, celery_app
from coach_pipeline.defs.runs import PARTITION_TAG, log_cancellation
from coach_pipeline.home.layout import Home, is_usable_name
from coach_runtime.errors import Interrupted, SetupError

_MAX_LOSSES = 3  # Of one step.
_POLL_SECONDS = 2
# A key for each run, which shows if Redis lost its data.
_RUN_KEY = "coach:run:"
_KEY_SECONDS = "86400"
_REDIS_FORGOT = (
    "Redis has lost its data, and perhaps a step with it. This run ends, and its retry goes on "
    "from the checkpoint."
)

# dagster-celery declares its task again for every step.
warnings.filterwarnings("ignore", "Task name 'execute_plan' is already registered")


@dg.executor(name="fleet", requirements=dg.multiple_process_executor_requirements())
def fleet_executor(context: dg.InitExecutorContext) -> dg.Executor:
    """Sends each step to a `coach worker`."""
    services = Services.from_environment()
    require_postgres(context.instance, Home())
    services.check_redis()
    log_cancellation(context.instance)
    return FleetExecutor(services)


class FleetExecutor(CeleryExecutor):
    def __init__(self, services: Services) -> None:
        super().__init__(  # type: ignore[no-untyped-call]
            RetryMode.ENABLED, services.redis, services.redis, config_source=SETTINGS
        )
        self._services = services
        self._home = Home()
        self._losses = Counter[str]()

    def execute(self, plan_context: Any, execution_plan: Any) -> Iterator[dg.DagsterEvent]:
        run = plan_context.dagster_run
        ended = threading.Event()
        events = super().execute(plan_context, execution_plan)  # type: ignore[no-untyped-call]
        name = run.tags.get(PARTITION_TAG)
        with (
            runs.claimed_run(self._home, run.run_id),
            self._home.using(name) if name and is_usable_name(name) else nullcontext(),
            closing(events),
        ):
            self._services.ask_redis("SET", _RUN_KEY + run.run_id, "1", "EX", _KEY_SECONDS)
            arguments = (plan_context.instance, run, ended)
            threading.Thread(target=self._watch, args=arguments, daemon=True).start()
            try:
                for event in events:
                    yield event
                    # Dagster would now wait for the step to finish, perhaps for hours.
                    metadata = event.engine_event_data.metadata if event.is_engine_event else {}
                    if "steps_interrupted" in metadata:
                        raise dg.DagsterExecutionInterruptedError
            finally:
                ended.set()

    def _watch(
        self, instance: dg.DagsterInstance, run: dg.DagsterRun, ended: threading.Event
    ) -> None:
        while not ended.wait(_POLL_SECONDS):
            try:
                if not self._services.ask_redis("EXPIRE", _RUN_KEY + run.run_id, _KEY_SECONDS):
                    instance.report_engine_event(_REDIS_FORGOT, run)
                    runs.interrupt_run(self._home, run.run_id)
                    return
                for claim in runs.abandoned(runs.of_steps(self._home), f"{run.run_id}.*"):
                    instance.report_engine_event(self._recover(claim), run)
            except SetupError:  # Redis may be back at the next look.
                continue
            except Exception:  # So may PostgreSQL.
                logging.getLogger("coach").exception("Could not look for lost steps.")

    def _recover(self, claim: Path) -> str:
        content = claim.read_bytes()
        claim.unlink()  # First, since the next worker's claim will have the same name.
        try:
            return self._send_again(**json.loads(content))
        except Exception:
            claim.write_bytes(content)
            raise

    def _send_again(self, worker: str, task_id: str, **task: Any) -> str:
        lost = f"The worker {worker} was lost during a step"
        with celery_app(self._services) as app:
            if self._losses[task_id] == _MAX_LOSSES:
                message = f"{lost}, as were {_MAX_LOSSES} before it. Check their logs."
                app.backend.mark_as_failure(task_id, Interrupted(message))
                return message
            app.send_task(TASK_EXECUTE_PLAN_NAME, task_id=task_id, **task)
        self._losses[task_id] += 1
        return f"{lost}. Another takes it up, from its checkpoint."
