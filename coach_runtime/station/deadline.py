"""Judges a part's views within the deadline, and logs its verdict before anyone is told."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

from coach_runtime.errors import CoachError
from coach_runtime.models.folder import log
from coach_runtime.station.live_model import LoadedModel
from coach_runtime.station.log.records import Record
from coach_runtime.station.parts import Answer, IncomingImage, JudgedPart, JudgedView, now
from coach_runtime.station.station import Station

Take = Callable[[], IncomingImage]  # It gives a view's image, or raises CoachError.

_ROW_SECONDS = 0.05  # The longest that a verdict waits for its row.
# With so many parts that wait to be logged, cameras' frames of ok parts are left out; then all are.
_FEW_WAITING, _MANY_WAITING = 4, 16
_MOST_WAITING = 64  # Then callers' files are too, which need no encoding: the disk must hang.


class Deadline:
    """For each part, call `judge`, then `log_verdict`, then tell whoever asked, then `finish`."""

    def __init__(self, station: Station, milliseconds: float) -> None:
        self.seconds = milliseconds / 1000
        self._station = station
        self._rows = ThreadPoolExecutor(1)
        self._afterwards = ThreadPoolExecutor(1)  # One thread, so that a part's rows stay in order.
        self._lock = threading.Lock()
        self._unfinished = 0

    def judge(
        self,
        part: JudgedPart,
        models: Mapping[str, LoadedModel],
        takes: Mapping[str, Take],
        workers: Executor,
    ) -> list[Future[JudgedView]]:
        """Give the part its views, by the deadline. Return the work that is not over by then."""
        taken = {view: IncomingImage(part.part_id) for view in models}

        def judge_view(view: str) -> JudgedView:
            try:
                taken[view] = takes[view]()
            except Exception as error:  # Whatever a camera's driver does.
                cause = str(error) if isinstance(error, CoachError) else type(error).__name__
                return failed(view, cause)
            return self._station.judge(view, taken[view], models[view], is_alone=len(models) == 1)

        def failed(view: str, cause: str) -> JudgedView:
            result = models[view].model.error(cause)
            return JudgedView(view, replace(taken[view]), models[view], result, has_failed=True)

        work = {view: workers.submit(judge_view, view) for view in models}
        done, late = wait(work.values(), self._seconds_left(part))
        part.views = [
            one.result() if one in done else failed(view, self._too_late)
            for view, one in work.items()
        ]
        return [one for one in late if not one.cancel()]

    def log_verdict(self, part: JudgedPart) -> bool:
        """Write the part's row, if that is quick. Return whether it was."""
        # Keys in the order of time keep their index quick.
        part.key = part.key or f"{time.time_ns():x}{secrets.token_hex(4)}"
        part.stamp()
        written = self._rows.submit(self._station.log.add, Record.of_verdict(part))
        is_ok = part.result.verdict == "ok"
        # A log that is slow must not make an ok part late.
        seconds = min(_ROW_SECONDS, self._seconds_left(part) / 2) if is_ok else _ROW_SECONDS
        with suppress(TimeoutError):
            return written.result(seconds)
        return False

    def fail_if_late(self, part: JudgedPart) -> bool:
        """Make it `error` if the deadline has passed. Return whether that changed its verdict."""
        if self._seconds_left(part) or part.result.verdict == "error":
            return False
        part.fault = self._too_late
        return True

    def finish(self, part: JudgedPart) -> None:
        """Have its findings and images logged and shown, now that nobody waits for them."""
        self._station.samples.settle(part)
        with self._lock:
            self._unfinished += 1
            most = _FEW_WAITING if part.result.verdict == "ok" else _MANY_WAITING
            for view in part.views:
                if self._unfinished > most:
                    view.incoming.pixels = None
                if self._unfinished > _MOST_WAITING:
                    view.incoming.content = b""
        earlier_rows = self._rows.submit(lambda: None)  # It is done once they are.
        self._afterwards.submit(self._record, part, earlier_rows)

    def log_acknowledgement(self, part: JudgedPart) -> None:
        record = Record({"key": part.key, "acknowledged": now()})
        self._afterwards.submit(self._station.log.add, record)

    def answer(
        self, part: JudgedPart, models: Mapping[str, LoadedModel], takes: Mapping[str, Take]
    ) -> Answer:
        """Take a caller's part through all the steps."""
        self._station.samples.admit(part)
        self.judge(part, models, takes, self._station.workers)
        part.answer()  # Its findings take time too.
        is_logged = self.log_verdict(part)
        if self.fail_if_late(part):
            is_logged = self.log_verdict(part)
        answer = part.answer() | {"logged": is_logged}
        self.finish(part)
        return answer

    def close(self) -> None:
        self._afterwards.shutdown()
        self._rows.shutdown()

    @property
    def _too_late(self) -> str:
        return f"It was not judged within the deadline of {1000 * self.seconds:g} ms."

    def _seconds_left(self, part: JudgedPart) -> float:
        return max(part.arrived + self.seconds - time.perf_counter(), 0)

    def _record(self, part: JudgedPart, earlier_rows: Future[None]) -> None:
        try:
            earlier_rows.result()
            for view in part.views:
                view.incoming.encode()
            self._station.record(part)
        except Exception:  # Its verdict's row stands, and the line goes on.
            log.exception("The findings of the part %r could not be logged.", part.part_id)
        finally:
            with self._lock:
                self._unfinished -= 1
