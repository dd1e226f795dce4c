"""A candidate that judges the same images as the live model, afterwards, and decides nothing."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from typing import Any

from coach_runtime.errors import InputError, ModelError
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.loading import load_model
from coach_runtime.station.alarms import Loop, Problem
from coach_runtime.station.background import Background
from coach_runtime.station.jobs import NO_JOB
from coach_runtime.station.log.records import Record
from coach_runtime.station.log.writer import PartLog
from coach_runtime.station.parts import JudgedPart
from coach_runtime.station.station import Station

_MAX_WAITING, _MAX_WAITING_BYTES = 64, 128 * 10**6  # Past either, images are counted as skipped.


class Shadow:
    waiting = 0

    def __init__(self, log: PartLog, folders: Mapping[tuple[int, str], Path]) -> None:
        """`folders` has the candidates, by job and view. Raise ModelError for a damaged one."""
        self.loops: list[Loop] = []
        self.problems: list[Problem] = []
        self._log = log
        self._candidates = {place: _open(folder.resolve()) for place, folder in folders.items()}
        self._runs = {one.sha256: one.folder.run for one in self._candidates.values()}
        self._background = Background(1, is_idle=True)
        self._lock = threading.Lock()
        self._sizes: list[int] = []  # Of the images that wait.

    def add(self, part: JudgedPart, record: Record) -> None:
        """Have each view of a logged part judged again, if there is time."""
        for view in part.views:
            candidate = self._candidates.get((part.job or NO_JOB, view.name))
            if (
                not candidate
                or part.purpose
                or part.fault
                or view.has_failed
                or not view.is_decoded
            ):
                continue
            fields = {name: record.part.get(name) for name in ("time", "image_sha256")}
            fields |= {"view": view.name, "live_verdict": view.result.verdict}
            fields |= {"live": view.loaded.model.sha256, "candidate": candidate.sha256}
            fields |= {"run": self._runs[candidate.sha256]}
            content = view.incoming.content
            if not (content and self._make_room(len(content))):
                self._log.add(Record(shadow=[fields | {"verdict": "skipped"}]))
                continue
            judged = self._background.submit(_judge, candidate.folder.path, content)
            judged.add_done_callback(partial(self._finish, fields, len(content)))

    def close(self) -> None:
        self._background.close()

    def _make_room(self, size: int) -> bool:
        with self._lock:
            if len(self._sizes) >= _MAX_WAITING or sum(self._sizes) > _MAX_WAITING_BYTES:
                return False
            self._sizes.append(size)
            return True

    def _finish(self, fields: dict[str, Any], size: int, judged: Future[dict[str, str]]) -> None:
        with self._lock:
            self._sizes.remove(size)
        if judged.cancelled():
            return
        self.problems = []
        if error := judged.exception():
            cause = f"The candidate in shadow has failed, which changes no verdict: {error}"
            self.problems = [Problem("shadow", f"{cause:.400} Check its files.")]
        found = {"verdict": "skipped"} if error else judged.result()
        self._log.add(Record(shadow=[fields | found]))


def add_shadow(station: Station) -> None:
    """Have the candidates that the station's jobs name judge its parts too."""
    folders = {
        (number, view): place.shadow
        for number, places in station.jobs.places.items()
        for view, place in places.items()
        if place.shadow
    }
    if folders:
        shadow = Shadow(station.log, folders)
        station.sources.append(shadow)
        station.on_record.append(shadow.add)
        station.on_close.append(shadow.close)


@cache
def _open(folder: Path) -> ImageModel:
    """Open it for the CPU, since a GPU would share its time and memory with the live model."""
    model = load_model(folder, "cpu")
    if not isinstance(model, ImageModel):
        raise ModelError(f"{folder} gives no verdicts on images, so it cannot run in shadow.")
    return model


def _judge(folder: Path, content: bytes) -> dict[str, str]:
    model = _open(folder)
    try:
        result = model.inspect_decoded(model.reader.open(content), model.batch_calls)
    except InputError as error:
        result = model.error(str(error))
    return {"verdict": result.verdict, "reason": result.reason}
