"""Steers a run while it trains, from any process that can write to its folder."""

import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

from coach_pipeline.contract.commands import Action, LiveCommand, check_live
from coach_pipeline.contract.events import Controlled, parse_event
from coach_pipeline.training.run_folder import Run
from coach_runtime import files
from coach_runtime.errors import SettingsError, TrainingError

QUEUED = "The trainer is busy. It will obey after its next step."


class Control:
    """Each method returns the trainer's answer, or None if `wait` seconds pass before it.

    The command then stays queued. One that is refused is a SettingsError, and training goes on.
    """

    def __init__(self, run_dir: str | os.PathLike[str], *, wait: float = 30) -> None:
        self._run = Run(Path(run_dir).resolve())
        self._wait = wait

    def pause(self) -> Controlled | None:
        return send(self._run, "pause", {}, self._wait)

    def resume(self) -> Controlled | None:
        return send(self._run, "resume", {}, self._wait)

    def stop(self) -> Controlled | None:
        """End training. The run goes on to export the best weights so far."""
        return send(self._run, "stop", {}, self._wait)

    def checkpoint(self) -> Controlled | None:
        return send(self._run, "checkpoint", {}, self._wait)

    def recapture(self) -> Controlled | None:
        return send(self._run, "recapture", {}, self._wait)

    def set(self, **values: float) -> Controlled | None:
        return send(self._run, "set", values, self._wait)


def send(run: Run, action: Action, values: Mapping[str, object], wait: float) -> Controlled | None:
    if (action == "set") != bool(values):
        raise SettingsError("Give values, such as learning_rate=3e-5, to `set` and to it alone.")
    _require_training(run)
    command = LiveCommand(
        id=uuid.uuid4().hex, action=action, values=check_live(run.job().live, values)
    )
    with (run.folder / files.EVENTS).open("a+b") as events:  # At its end.
        # One appending write, so that commands from several people never mix.
        with (run.folder / files.CONTROL).open("ab", buffering=0) as commands:
            commands.write(command.model_dump_json().encode() + b"\n")
        deadline = time.monotonic() + wait
        line = b""
        while time.monotonic() < deadline:
            was_training = run.is_at_work and not run.has(files.TRAINING)
            line += events.readline()
            if line.endswith(b"\n"):
                event = parse_event(line.decode(errors="replace"))
                line = b""
                if isinstance(event, Controlled) and event.id == command.id:
                    if not event.accepted:
                        raise SettingsError(event.message)
                    return event
            elif was_training:
                time.sleep(0.05)
            else:
                raise TrainingError(f"Training ended in {run.folder} before it read the command.")
    return None


def _require_training(run: Run) -> None:
    if not run.has(files.JOB):
        raise TrainingError(f"{run.folder} has no {files.JOB}. Give the folder of a run.")
    if run.has(files.TRAINING):
        raise TrainingError(f"Training is finished in {run.folder}, so it takes no commands.")
    job = run.job()
    if not job.has_loop:
        raise TrainingError(
            f"{job.recipe} is fitted in one go, so it takes no commands. To end the run, stop "
            "the command or the Dagster run that started it."
        )
    if not run.is_at_work:
        raise TrainingError(
            f"Nothing is training in {run.folder}. `coach train DIR --resume` starts it again."
        )
