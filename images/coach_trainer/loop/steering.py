"""Reads the live commands in control.jsonl, between steps."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from coach_pipeline.contract.commands import LiveCommand
from coach_pipeline.contract.events import Listener, Warned
from coach_runtime import files
from coach_trainer.host import Stopped
from coach_trainer.loop import replicas

_PAUSE_POLL_SECONDS = 0.1


class Steering:
    def __init__(self, folder: Path, emit: Listener, interrupted: Callable[[], bool]) -> None:
        self._path = folder / files.CONTROL
        self._emit = emit
        self._interrupted = interrupted
        self._bytes_read = 0
        self.paused = False  # Not kept: whoever starts a run again wants it to run.
        self.changes: list[dict[str, Any]] = []  # The commands that changed the result.

    def commands(self) -> Iterator[LiveCommand]:
        """Yield each new command, and wait for more while paused. Raise Stopped if interrupted."""
        while True:
            # The leader's view, so that every process acts at the same step.
            line, interrupted = replicas.leaders((self._next_line(), self._interrupted()))
            if interrupted:
                raise Stopped
            if line:
                self._bytes_read += len(line)
                try:
                    yield LiveCommand.model_validate_json(line)
                except ValidationError:
                    message = f"Skipped a line of {files.CONTROL} that is not a command."
                    self._emit(Warned(message=message))
            elif self.paused:
                time.sleep(_PAUSE_POLL_SECONDS)
            else:
                return

    def record(self, command: LiveCommand, step: int) -> None:
        if command.action in ("set", "stop"):
            self.changes.append({"step": step, "action": command.action, "values": command.values})

    def state_dict(self) -> dict[str, Any]:
        return {"bytes_read": self._bytes_read, "changes": self.changes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bytes_read = state["bytes_read"]
        self.changes = state["changes"]

    def _next_line(self) -> bytes | None:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._bytes_read)
            line = file.readline()
            if line.endswith(b"\n"):
                return line
        return None
