"""The station, called as a source of parts calls it."""

import threading
from types import SimpleNamespace

import pytest

from benchmarks.line import read_parts
from coach_runtime.station.jobs import NO_JOB, Jobs
from coach_runtime.station.live_model import Place
from coach_runtime.station.log.database import Retention
from coach_runtime.station.log.writer import PartLog
from coach_runtime.station.parts import IncomingImage
from coach_runtime.station.station import Busy, Limits, Station


@pytest.fixture
def station(plates, tmp_path):
    jobs = Jobs({NO_JOB: {"": Place("plates", plates.model)}}, "cpu", "auto")
    return Station(
        "plates", jobs, PartLog(tmp_path, Retention(10**9, 10**9, 1)), Limits(1, 1, queue=1)
    )


def test_a_source_needs_no_http_to_have_parts_judged_and_logged(station, plates, tmp_path):
    incoming = IncomingImage("A", plates.faulty())
    with station.running(lambda: None), station.queued():
        station.check_size(incoming)
        answer = station.submit(incoming).result()
        with pytest.raises(Busy) as busy, station.queued():
            pass
        station.refuse(IncomingImage("B"), str(busy.value))
    assert (answer["verdict"], answer["logged"]) == ("nok", True)
    assert read_parts(tmp_path, "part_id, verdict") == [("A", "nok"), ("B", "error")]


def test_a_source_that_fails_stops_the_station(station):
    def fail(stop):
        raise OSError("The camera is gone.")

    station.sources.append(SimpleNamespace(loops=[fail], waiting=0, problems=[]))
    stopped = threading.Event()
    with pytest.raises(OSError, match="camera"), station.running(stopped.set):
        assert stopped.wait(10)
