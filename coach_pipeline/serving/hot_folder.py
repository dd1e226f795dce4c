"""Judges each image that a camera writes into a folder, once."""

import os
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

from coach_pipeline.contract.errors import InputError, TooLarge
from coach_pipeline.runtime.model_folder import log
from coach_pipeline.serving.station import Answer, Part, Station
from coach_pipeline.vision.images import IMAGE_SUFFIXES, UNREAD_SUFFIXES

# A file is whole once it has stopped changing, and decodes. One that never does gets `error`.
SETTLE_SECONDS, PATIENCE_SECONDS = 1.0, 10.0
_POLL_SECONDS = 0.2
_SUFFIXES = IMAGE_SUFFIXES | UNREAD_SUFFIXES


class HotFolder:
    """The log says what has been judged, so the folder itself is never written."""

    def __init__(self, folder: Path, station: Station, report: Callable[[Answer], None]) -> None:
        self._folder, self._station, self._report = folder, station, report
        self._judged: dict[str, str] = {}  # Stamps, by path.
        self._first_seen: dict[tuple[str, str], float] = {}

    def watch(self, stop: threading.Event) -> None:
        pause = 0.0
        while not stop.wait(pause):
            began, errors = time.monotonic(), list[OSError]()
            stamps = dict(self._stamps(errors))
            pause = max(_POLL_SECONDS, 4 * (time.monotonic() - began))  # For a vast folder.
            self._complain(errors)
            if not errors:
                self._judged = {path: s for path, s in self._judged.items() if path in stamps}
            self._judge_all(self._settled(stamps), stop)

    def _stamps(self, errors: list[OSError]) -> Iterator[tuple[str, str]]:
        for parent, folders, names in os.walk(self._folder, onerror=errors.append):
            folders[:] = (name for name in folders if name[0] != ".")
            for path in (Path(parent, name) for name in names if name[0] != "."):
                if path.suffix.lower() in _SUFFIXES and (stamp := _stamp(path)):
                    yield str(path), stamp

    def _complain(self, errors: list[OSError]) -> None:
        error = f"Cannot watch {errors[0].filename}: {errors[0].strerror}." if errors else None
        if error and error != self._station.watch_error:
            log.error(error)
        self._station.watch_error = error

    def _settled(self, stamps: dict[str, str]) -> list[tuple[str, str]]:
        """By this machine's own clock, since a camera's may be wrong."""
        now, new = time.monotonic(), [f for f in stamps.items() if self._judged.get(f[0]) != f[1]]
        self._first_seen = {file: self._first_seen.get(file, now) for file in new}
        settled = (file for file, at in self._first_seen.items() if now - at >= SETTLE_SECONDS)
        return sorted(settled, key=lambda file: (int(file[1].partition("-")[0] or 0), file[0]))

    def _judge_all(self, files: list[tuple[str, str]], stop: threading.Event) -> None:
        pending = deque[Future[Answer | None]]()
        for file in files:
            if stop.is_set():
                break
            if self._station.log.has_file(*file):
                self._judged[file[0]] = file[1]
                continue
            pending.append(self._station.workers.submit(self._judge, *file))
            if len(pending) > self._station.calls and (answer := pending.popleft().result()):
                self._report(answer)
        for answer in filter(None, (future.result() for future in pending)):
            self._report(answer)

    def _judge(self, file: str, stamp: str) -> Answer | None:
        """None if it is not whole yet."""
        station, path, loaded = self._station, Path(file), self._station.live.loaded
        part, image, cause = Part(path.stem, file=file, file_stamp=stamp), None, ""
        with station.queued(may_refuse=False):
            try:
                station.limits.require_bytes(path.stat().st_size)
                part.content = path.read_bytes()
                station.admit(part)
                image = loaded.model._reader.open(part.content, file)
            except TooLarge as error:
                cause = str(error)
            except Exception as error:  # Whatever a torn file does to a decoder.
                if time.monotonic() - self._first_seen[file, stamp] < PATIENCE_SECONDS:
                    return None
                cause = str(error) if isinstance(error, InputError) else f"Cannot read it: {error}"
            if _stamp(path) not in (stamp, None):
                return None
            answer = station.inspect(part, loaded, image) if image else station.refuse(part, cause)
        self._judged[file] = stamp
        return {"file": file, **answer}


def _stamp(path: Path) -> str | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return f"{status.st_mtime_ns}-{status.st_size}" if stat.S_ISREG(status.st_mode) else None
