"""The page, searches and reports over ten million rows, and what they and a shadow cost a line."""

import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count, cycle
from pathlib import Path

import numpy as np

from benchmarks.figures import Row, Workplace, timed
from benchmarks.line import Client, Server, distinct_frame
from benchmarks.runs import shared, trained
from coach_runtime.station.log.format import FILE_NAME, migrate
from coach_runtime.station.log.upkeep import index_part_ids

_SET = "ball-screw"
_ROWS, _ROWS_IN_A_SECOND, _ROWS_IN_A_LOT = 10_000_000, 5, 5000
_TURNS, _PARTS_IN_A_TURN = 10, 100
_BUSY_LINE = 10  # Parts a second, which leave a candidate little time.
# Synthetic parts: 2% rejected, of three classes, and one in a thousand with an error.
_FILL = """
    WITH RECURSIVE numbers (n, dice) AS (
        SELECT 1, 0 UNION ALL SELECT n + 1, abs(random()) % 1000 FROM numbers WHERE n < :rows
    )
    INSERT INTO parts (time, part_id, image_sha256, verdict, score, label, reason, job, lot,
        model_sha256, milliseconds, result)
    SELECT strftime('%Y-%m-%dT%H:%M:%f+00:00', :start + 1.0 * n / :rate, 'unixepoch'),
        printf('SN-%010d', n), lower(hex(randomblob(32))),
        CASE WHEN dice < 20 THEN 'nok' WHEN dice = 20 THEN 'error' ELSE 'ok' END, 0.1,
        CASE WHEN dice < 12 THEN 'pit' WHEN dice < 18 THEN 'scratch' WHEN dice < 20 THEN 'dent' END,
        'A synthetic row.', 1 + n / :lot % 3, 'L' || (n / :lot), hex(zeroblob(32)), 20,
        '{"detections":[]}'
    FROM numbers
"""


def _fill(folder: Path, rows: int) -> datetime:
    """Write a log whose last part is of this minute. Return the time of its first."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    start = datetime.now(UTC) - timedelta(seconds=rows / _ROWS_IN_A_SECOND)
    values = {"start": start.timestamp(), "rate": _ROWS_IN_A_SECOND, "lot": _ROWS_IN_A_LOT}
    with closing(sqlite3.connect(folder / FILE_NAME)) as database, database:
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -2000000")
        migrate(database)
        database.execute(_FILL, values | {"rows": rows})
        index_part_ids(database)
    return start


def _requests(start: datetime, rows: int) -> dict[str, list[str]]:
    """Return what a browser asks for, by what its user does."""
    day = (start + timedelta(days=1)).date()
    early = f"{rows // 100 + 7:010d}"
    return {
        "The page": ["/", "/status", "/shift", "/parts", "/part"],
        "A search for a whole serial number": [f"/parts?part_id=SN-{early}"],
        "A search for its last five digits": [f"/parts?part_id={early[-5:]}"],
        "A search for digits that no part has": ["/parts?part_id=00000000000"],
        "A search for the prefix and its zeros": ["/parts?part_id=sn-0000000"],
        "A search for a lot's rejects of a class": ["/parts?lot=L3&verdict=nok&label=dent"],
        "A search for a class that no part has": ["/parts?label=crack"],
        "A search for errors of a job, by digits": ["/parts?verdict=error&job=2&part_id=123"],
        "This shift's report": ["/report"],
        "An old shift's report": [f"/report?from={day}T06:00&to={day}T14:00"],
        "A lot's report, as CSV": ["/report?lot=L3&format=csv"],
        "The report of the whole log": [f"/report?from={start.date() - timedelta(days=1)}"],
    }


def _ask_all(client: Client, paths: Sequence[str]) -> None:
    for path in paths:
        status, answer = client.ask(path)
        if status != 200:
            raise RuntimeError(f"{path}: {status} {answer}")


class _Camera:
    """Sends a part at the line's pace, and keeps the answers' times."""

    def __init__(self, place: Workplace, parts_in_a_second: int) -> None:
        self._seconds = 1 / parts_in_a_second
        images = sorted(shared(place, _SET).glob("test/**/*.jpg"))
        total = place.scaled(_TURNS * _PARTS_IN_A_TURN, _TURNS) * 2 + _PARTS_IN_A_TURN
        contents = cycle([image.read_bytes() for image in images])
        self._frames = iter([distinct_frame(next(contents), number) for number in range(total)])
        self._ids = count()

    def send(self, server: Server, parts: int) -> list[float]:
        client = Client(server.port)
        times = []
        for _ in range(parts):
            path = f"/inspect?part_id=P{next(self._ids)}"
            times.append(1000 * timed(partial(client.ask, path, next(self._frames))))
            time.sleep(max(self._seconds - times[-1] / 1000, 0))
        return times


@contextmanager
def _meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """Do the work once a second, until the block ends."""
    is_over = threading.Event()

    def repeat() -> None:
        work()
        while not is_over.wait(1):
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _compare(work: str, ours: Sequence[float], alone: Sequence[float], target: str) -> Row:
    (p50, p99), (base_p50, base_p99) = (np.percentile(one, [50, 99]) for one in (ours, alone))
    return Row(
        work,
        f"p50 {p50:.1f} ms, p99 {p99:.1f}",
        f"p50 {base_p50:.1f} ms, p99 {base_p99:.1f}",
        f"{p50 / base_p50 - 1:+.1%}, {p99 / base_p99 - 1:+.1%}",
        target,
    )


def measure(place: Workplace) -> Iterator[Row]:
    model = trained(place, shared(place, _SET), "auto").run
    camera = _Camera(place, _ROWS_IN_A_SECOND)
    folder = place.folder / "large-log"
    rows = place.scaled(_ROWS)
    requests = _requests(_fill(folder, rows), rows)
    yield Row(f"A log of {rows:,} rows", f"{(folder / FILE_NAME).stat().st_size / 1e9:.1f} GB")
    parts = place.scaled(_PARTS_IN_A_TURN)
    with Server(folder, model, "--timezone=UTC") as server:
        camera.send(server, parts)
        client = Client(server.port)
        times: dict[str, list[float]] = {name: [] for name in requests}
        names = cycle(requests)

        def use_the_page() -> None:
            _ask_all(client, ["/status", "/shift"])
            name = next(names)
            times[name].append(timed(partial(_ask_all, client, requests[name])))

        alone, watched = [], []
        for _ in range(_TURNS):
            alone += camera.send(server, parts)
            client = Client(server.port)  # The server closes an idle connection.
            with _meanwhile(use_the_page):
                watched += camera.send(server, parts)
    shutil.rmtree(folder)
    for name, each in times.items():
        if each:
            yield Row(name, f"{np.median(each):.2f} s, at most {max(each):.2f}", target="1 s")
    yield _compare("A part meanwhile, and with no page open", watched, alone, "10%")


def measure_shadow(place: Workplace) -> Iterator[Row]:
    """Two servers take turns. One has a copy of its model in shadow."""
    model = trained(place, shared(place, _SET), "auto").run
    camera = _Camera(place, _BUSY_LINE)
    folder = place.folder / "shadow"
    shutil.rmtree(folder, ignore_errors=True)
    parts = place.scaled(_PARTS_IN_A_TURN)
    with (
        Server(folder / "alone", model) as plain,
        Server(folder / "beside", model, "--shadow", model) as shadowed,
    ):
        alone, beside = [], []
        for _ in range(_TURNS):
            alone += camera.send(plain, parts)
            beside += camera.send(shadowed, parts)
            time.sleep(1)  # For the candidate to catch up.
        (totals,) = shadowed.ask("/shift")[1]["shadow"]
    yield _compare("A part with a candidate in shadow, and without", beside, alone, "")
    yield Row("The candidate's parts", "{same:,} judged, {skipped:,} skipped".format(**totals))
