"""A run's last two checkpoints."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from coach_pipeline.contract.events import Event, Warned
from coach_pipeline.contract.params import differences
from coach_runtime import files
from coach_runtime.errors import SettingsError
from coach_runtime.storage import atomically
from coach_trainer.loop.weights import DamagedWeights, read_saved


class Checkpoints:
    def __init__(self, folder: Path, emit: Callable[[Event], None]) -> None:
        self._last, self._previous = folder / files.CHECKPOINT, folder / files.PREVIOUS_CHECKPOINT
        self._emit = emit
        self._last_is_whole = False  # A torn one must never replace the one before it.

    def write(self, content: bytes) -> None:
        with atomically(self._last) as partial:
            partial.write_bytes(content)  # First, so that a full disk moves nothing.
            if self._last_is_whole and self._last.exists():
                self._last.replace(self._previous)
        self._last_is_whole = True

    def read(self, work: Mapping[str, Any]) -> dict[str, Any] | None:
        """The newest whole checkpoint, if there is one. It must be of the same `work`."""
        for path, instead in ((self._last, "the one before"), (self._previous, "the start")):
            if not path.exists():
                continue
            try:
                saved = read_saved(path)
            except DamagedWeights:
                instead = instead if self._previous.exists() else "the start"
                message = f"{path.name} is damaged, so training goes back to {instead}."
                self._emit(Warned(message=message))
                continue
            if unlike := differences(saved["work"], work):
                raise SettingsError(
                    f"{path.name} is from other work: {'; '.join(unlike)}. "
                    "Restore that, or start a new run."
                )
            self._last_is_whole = path == self._last
            return saved
        return None
