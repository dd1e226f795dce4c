"""The trainer's two links to its host: events on stdout, and the lifeline on stdin."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from coach_pipeline.contract.events import Event

GRACE_SECONDS = 20


def take_stdout() -> TextIO:
    """Keep stdout for events, and send all other prints, C libraries' too, to stderr."""
    stream = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    return stream


def report(stream: TextIO, event: Event) -> None:
    # With the host gone there is still a checkpoint to write.
    with suppress(BrokenPipeError):
        print(event.model_dump_json(), file=stream, flush=True)


class Stopped(Exception):
    """The host asked the trainer to stop, or died."""


class Lifeline:
    """Ends the trainer when stdin closes or SIGTERM arrives, so it never outlives its host."""

    def __init__(self) -> None:
        self._cut = threading.Event()
        self._has_unsaved_work = False

    def watch(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self._cut.set())
        threading.Thread(target=self._read_to_the_end, daemon=True).start()
        threading.Thread(target=self._exit_once_cut, daemon=True).start()

    def is_cut(self) -> bool:
        return self._cut.is_set()

    def check(self) -> None:
        if self.is_cut():
            raise Stopped

    @contextmanager
    def unsaved_work(self) -> Iterator[None]:
        """Make a stop wait a while for `check`. Outside the block, it ends the process at once."""
        self._has_unsaved_work = True
        yield
        self._has_unsaved_work = False  # Not on an error, which still has to be reported.

    def _read_to_the_end(self) -> None:
        while os.read(0, 4096):
            pass
        self._cut.set()

    def _exit_once_cut(self) -> None:
        self._cut.wait()
        if self._has_unsaved_work:
            time.sleep(GRACE_SECONDS)
        os._exit(128 + signal.SIGTERM)
