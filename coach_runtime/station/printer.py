"""Prints a line for each watched part, and never holds the line up."""

import json
import os
import queue
import sys
import threading

from coach_runtime.models.folder import log
from coach_runtime.station.station import Answer

_MAX_WAITING = 1000


class Printer:
    def __init__(self) -> None:
        self._lines, self._has_failed = queue.Queue[bytes](_MAX_WAITING), False
        threading.Thread(target=self._write, daemon=True).start()

    def print(self, answer: Answer) -> None:
        try:
            self._lines.put_nowait(f"{json.dumps(answer)}\n".encode())
        except queue.Full:
            self._fail("nothing reads them")

    def _write(self) -> None:
        while line := self._lines.get():
            try:
                while line:  # Past Python's buffer, whose lock a stalled write would keep at exit.
                    line = line[os.write(sys.stdout.fileno(), line) :]
            except OSError as error:
                self._fail(str(error.strerror))

    def _fail(self, cause: str) -> None:
        if not self._has_failed:
            log.error("Verdicts are missing from stdout: %s. The log still gets them.", cause)
        self._has_failed = True
