"""Runs one job and decides whether it succeeded."""

import signal
import threading
from dataclasses import dataclass, field
from typing import Any

from coach_pipeline.contract.events import Artifact, Event, Failed, Finished, Listener
from coach_pipeline.contract.job import Job
from coach_pipeline.training import device_queue, podman
from coach_pipeline.training.process import LogTail, run_command
from coach_pipeline.training.run_folder import Run
from coach_pipeline.training.runners import Runner
from coach_runtime import errors, files
from coach_runtime.storage import altered_files

_REQUIRED = {"train": files.WEIGHTS, "export": files.ONNX}


@dataclass
class JobResult:
    results: dict[str, Any] | None = None
    artifacts: dict[str, str] = field(default_factory=dict)
    failure: Failed | None = None


def execute(
    job: Job, run: Run, runner: Runner, emit: Listener, stop: threading.Event | None = None
) -> JobResult:
    """Success is exit 0, and a `finished` event, and artifacts whose hashes match."""
    runner.prepare(run.folder)
    job.write(run.folder / job.file_name)
    result, tail = JobResult(), LogTail()
    with (run.folder / files.EVENTS).open("a", encoding="utf-8", buffering=1) as log:

        def observe(event: Event) -> None:
            log.write(event.model_dump_json() + "\n")
            tail.note(event)
            if isinstance(event, Artifact):
                result.artifacts[event.name] = event.sha256
            elif isinstance(event, Finished):
                result.results = event.results
            elif isinstance(event, Failed):
                result.failure = result.failure or event  # Other processes fail because of it.

        try:
            status = run_command(
                runner.command(job, run.folder),
                emit,
                observe=observe,
                env=runner.environment(),
                # When memory runs out, podman's monitor leaves a file named `oom` there.
                cwd=run.folder if runner.name == "podman" else None,
                stop=stop,
                has_lifeline=True,
                silence_seconds=runner.context.silence_seconds,
                # Nothing finds an orphaned process, so the next run waits for it to end.
                pass_fds=device_queue.held_files() if runner.name == "local" else (),
            )
        except errors.Interrupted as error:
            observe(Failed(message=str(error), error="Interrupted"))
            raise
        finally:
            runner.clean_up()
            run.remove()

        if failure := result.failure or _fault(job, run, result, status, str(tail)):
            if not result.failure:
                observe(failure)
            kind = errors.BY_NAME.get(failure.error, errors.TrainingError)
            raise kind(
                f"{tail.after(failure.message)}\n\nThe whole log is {run.folder / files.EVENTS}"
            )
    return result


def _fault(job: Job, run: Run, result: JobResult, status: int, log: str) -> Failed | None:
    # podman 4 does not mark a container as OOMKilled, so SIGKILL is the only sign.
    if status in (128 + signal.SIGKILL, -signal.SIGKILL):
        return Failed(
            message="The trainer was killed (exit 137), most likely because it ran out of memory. "
            "Lower batch_size, or give it more with the `memory` setting.",
            error="Interrupted",
        )
    if status in (125, 126, 127) and job.runner == "podman":
        if fix := podman.diagnose(log):
            return Failed(message=f"The container did not start. {fix}", error="SetupError")
        return Failed(message="podman lost the container. Run `coach doctor`.", error="Interrupted")
    if status:
        return Failed(
            message=f"The trainer crashed with exit status {status} and did not say why. Run "
            "`coach doctor`, then start the run again: it goes on from its last checkpoint.",
            error="Interrupted",
        )
    missing = [_REQUIRED[step] for step in job.steps if _REQUIRED[step] not in result.artifacts]
    missing += altered_files(run.folder, result.artifacts)
    if missing or result.results is None:
        lack = f"these artifacts whole: {', '.join(missing)}" if missing else "a `finished` event"
        return Failed(
            message=f"The trainer exited with 0 but without {lack}. Check the disk and any pinned "
            "`image`, and start the run again."
        )
    return None
