"""Obeys the commands in control.jsonl, between steps."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from coach_pipeline.contract.commands import LiveCommand
from coach_pipeline.contract.events import Controlled, Warned
from coach_runtime import files
from coach_runtime.errors import SettingsError
from coach_trainer.host.lifeline import Stopped
from coach_trainer.loop import replicas
from coach_trainer.loop.callbacks import Callback
from coach_trainer.loop.records import EpochRecord, StepRecord
from coach_trainer.loop.state import LoopState

_PAUSE_POLL_SECONDS = 0.1


class Steering(Callback):
    def __init__(self, interrupted: Callable[[], bool]) -> None:
        self._interrupted = interrupted
        self._bytes_read = 0
        self.paused = False  # Not kept: whoever starts a run again wants it to run.
        self.changes: list[dict[str, Any]] = []  # The commands that changed the result.

    def on_step(self, loop: LoopState, step: StepRecord) -> None:
        self._obey_all(loop)

    def on_epoch(self, loop: LoopState, epoch: EpochRecord) -> None:
        self._obey_all(loop)

    def _obey_all(self, loop: LoopState) -> None:
        while True:
            # The leader's view, so that every process acts at the same step.
            line, interrupted = replicas.leaders((self._next_line(loop), self._interrupted()))
            if interrupted:
                raise Stopped
            if line:
                self._bytes_read += len(line)
                self._answer(loop, line)
            elif self.paused:
                time.sleep(_PAUSE_POLL_SECONDS)
            else:
                return

    def _next_line(self, loop: LoopState) -> bytes | None:
        with suppress(FileNotFoundError), (loop.folder / files.CONTROL).open("rb") as file:
            file.seek(self._bytes_read)
            if (line := file.readline()).endswith(b"\n"):
                return line
        return None

    def _answer(self, loop: LoopState, line: bytes) -> None:
        try:
            command = LiveCommand.model_validate_json(line)
        except ValidationError:
            loop.emit(Warned(message=f"Skipped a line of {files.CONTROL} that is not a command."))
            return
        try:
            message, accepted = self._obey(loop, command), True
        except SettingsError as error:
            message, accepted = str(error), False
        step = loop.position.steps
        if accepted and command.action in ("set", "stop"):
            self.changes.append({"step": step, "action": command.action, "values": command.values})
        if accepted:
            loop.save_checkpoint()  # So that a crash neither undoes nor repeats a command.
        fields = command.model_dump(exclude={"version"})
        loop.emit(Controlled(**fields, accepted=accepted, message=message, step=step))

    def _obey(self, loop: LoopState, command: LiveCommand) -> str:
        where = f"step {loop.position.steps}"
        match command.action:
            case "pause":
                self.paused = True
                return f"Paused after {where}."
            case "resume":
                self.paused = False
                return f"Going on from {where}."
            case "stop":
                self.paused = False
                loop.request_stop()
                return f"Stopping after {where}. The best weights so far will be used."
            case "checkpoint":
                return f"Saved a checkpoint at {where}."
            case "recapture":
                loop.recapture()
                return f"Capturing the step again after {where}."
            case "set":
                loop.set(**command.values)
                values = ", ".join(f"{name}={value:g}" for name, value in command.values.items())
                return f"Set {values} after {where}."
        raise SettingsError(f"This trainer has no command {command.action!r}.")

    def state_dict(self) -> dict[str, Any]:
        return {"bytes_read": self._bytes_read, "changes": self.changes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bytes_read, self.changes = state["bytes_read"], state["changes"]
