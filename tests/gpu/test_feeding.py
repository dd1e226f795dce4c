"""Work around the graph overlaps, and a server whose GPU is lost ends. The GPU is a stand-in."""

import threading
from functools import partial

import pytest

from benchmarks.stand_in_gpu import StandInGpu
from coach_runtime import load_model
from coach_runtime.errors import SetupError
from coach_runtime.models import backend
from coach_runtime.station.jobs import NO_JOB, Jobs
from coach_runtime.station.live_model import Place
from coach_runtime.station.log.database import Retention
from coach_runtime.station.log.writer import PartLog
from coach_runtime.station.parts import IncomingImage
from coach_runtime.station.station import Limits, Station
from tests.stored import COMPACT, unpack


@pytest.fixture
def stored(home):
    (registry,) = unpack(COMPACT, home).registries()
    return registry.current, min(home.glob("datasets/*/valid/*.jpg"))


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr("coach_runtime.models.model.usable_cores", lambda: 5)
    with (stand_in := StandInGpu()).installed():
        yield stand_in


def test_six_images_are_prepared_at_once_and_two_at_most_are_on_the_card(stored, gpu):
    folder, photo = stored
    model = load_model(folder, precision="fp32")
    together = threading.Barrier(6, timeout=30)

    def read():
        together.wait()
        return model.reader.open(photo)

    assert len(list(model.predict_all([read] * 60))) == 60
    results = list(model.inspect_all([partial(model.reader.open, photo)] * 20))
    assert {one.verdict for one in results} == {model.inspect(photo).verdict} != {"error"}
    assert len(model.infer_batch([photo] * 30)) == 30
    assert gpu.most_at_once <= 2
    assert model.backend(1) is model.backend(model.batch_calls)


def test_a_server_ends_if_its_gpu_fails_twice(stored, gpu, tmp_path):
    folder, photo = stored
    jobs = Jobs({NO_JOB: {"": Place("parts", folder)}}, "auto", "fp32")
    station = Station("parts", jobs, PartLog(tmp_path, Retention(10**9, 0, 0)), Limits(9, 9, 9))
    has_stopped = threading.Event()

    def verdict(fault):
        gpu.fault = fault
        return station.submit(IncomingImage(None, photo.read_bytes())).result()["verdict"]

    assert verdict("a passing fault") == "error"
    assert [one.topic for one in station.problems if one.stops_parts] == ["device"]
    assert (verdict("") != "error", station.device_failure) == (True, "")
    assert verdict("CUDA failure 700: an illegal memory access was encountered") == "error"
    with pytest.raises(SetupError, match="illegal memory"), station.running(has_stopped.set):
        assert has_stopped.wait(30)


def test_tensorrt_builds_in_fp16_only_for_that_graph():
    flags = [backend.tensorrt_options({}, 0, one)["trt_fp16_enable"] for one in ("fp32", "fp16")]
    assert flags == ["0", "1"]
