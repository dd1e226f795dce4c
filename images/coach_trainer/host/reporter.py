"""The event stream."""

import contextlib
import os
from typing import Self, TextIO

from coach_pipeline.contract.events import Event


class Reporter:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    @classmethod
    def take_stdout(cls) -> Self:
        """Keep stdout for events, and send all other prints, C libraries' too, to stderr."""
        stream = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)
        return cls(stream)

    def emit(self, event: Event) -> None:
        # With the host gone there is still a checkpoint to write.
        with contextlib.suppress(BrokenPipeError):
            print(event.model_dump_json(), file=self._stream, flush=True)
