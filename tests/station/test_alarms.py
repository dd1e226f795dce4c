"""What raises an alarm on a real server, what ends it, and the check with physical samples."""

import time

import pytest
from PIL import Image

from benchmarks.line import Server
from coach_runtime.station.symptoms import Symptoms
from tests.station.support import Cell, health, saved, soon
from tests.stored import LINE, unpack
from tests.support.helpers import answer, coach


def alarms(server):
    return {alarm["topic"]: alarm for alarm in health(server)["alarms"]}


def send(server, frames, query=""):
    return [server.ask(f"/inspect{query}", frame)[1]["verdict"] for frame in frames]


def test_a_drift_alarm_outlasts_a_new_version_and_a_restart(home, plates):
    log = unpack(LINE, home).inspections("plates")  # Its last 50 parts were too dark.
    server = Server(log, "plates")
    with server:
        key = soon(lambda: alarms(server).get("drift plates"))["key"]
        assert server.ask(f"/acknowledge?key={key}", b"")[1] == {"ok": True}
        assert coach("models", "threshold", "plates", 0.999).exit_code == 0
        soon(lambda: health(server)["model_version"] == 2)
        send(server, [plates.good()] * 200, "?by_hand=true")
        assert "lamp" in alarms(server)["drift plates"]["message"]
    with server:
        alarm = soon(lambda: alarms(server).get("drift plates"))
        assert (alarm["key"], bool(alarm["acknowledged"])) == (key, True)
        good = [path.read_bytes() for path in home.glob("datasets/plates/*/good/*")]
        send(server, (good * 4)[:150])
        soon(lambda: "drift plates" not in alarms(server))
    report = answer("shift-report", "plates", "--from=2020-01-01")
    with open(report["csv"]) as file:  # noqa: PTH123
        text = file.read()
    assert (report["parts"], "version 2" in text, "127.0.0.1" in text) == (200, True, True)


def test_runs_of_errors_and_of_rejects_raise_alarms_until_they_end(plates, tmp_path):
    with Server(tmp_path, plates.model) as server:
        send(server, [plates.faulty()] * 5)
        soon(lambda: "rejects" in alarms(server))
        assert health(server)["status"] == "ok"
        send(server, [saved(Image.new("L", (64, 64)))] * 5)
        assert "Check the lamp" in soon(lambda: alarms(server).get("errors"))["message"]
        send(server, [plates.good()] * 4)
        soon(lambda: "errors" not in alarms(server))
        assert "rejects" in alarms(server)
        send(server, [plates.good()])
        soon(lambda: "rejects" not in alarms(server))


@pytest.mark.parametrize(
    ("gaps", "limit"),
    [
        ([], 60),
        ([0.5] * 20, 5),
        ([10] * 20, 30),
        ([1, 900, 1, 1, 1800, 1], 5),
        ([1, 1, 40] * 5, 120),
    ],
)
def test_silence_is_measured_against_the_lines_own_pace(monkeypatch, gaps, limit):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    symptoms = Symptoms(None)
    for gap in (0, *gaps):
        clock[0] += gap
        symptoms.add("ok", "")
    found = []
    for seconds in (limit - 1, 2):
        clock[0] += seconds
        found.append([problem.topic for problem in symptoms.warnings()])
    assert (found, list(symptoms.problems())) == ([[], ["silence"]], [])


def test_a_failed_check_with_samples_drops_ready_until_one_passes(plates, tmp_path):
    cell = Cell(tmp_path, plates)  # Its camera gives good and faulty parts in turn.
    with cell:
        assert cell.server.ask("/check?good=2", b"")[1]["next"] == "good"
        assert [cell.plc.inspect().verdict for _ in range(2)] == ["ok", "nok"]
        assert (cell.plc.signals().ready, cell.plc.inspect().verdict) == (False, "error")
        assert send(cell.server, [plates.good()]) == ["error"]
        assert "A good sample was rejected" in health(cell.server)["problems"][0]
    with cell.server:
        assert not cell.plc.signals().ready
        cell.server.ask("/check", b"")
        cell.plc.wait_until(lambda signals: signals.ready)
        assert [cell.plc.inspect().verdict for _ in range(3)] == ["ok", "nok", "ok"]
        assert cell.server.ask("/check")[1]["last"]["passed"]
        cell.plc.close()
    purposes = [purpose for (purpose,) in cell.server.logged("purpose")]
    assert purposes == ["sample", "sample", None, None, "sample", "sample", None]
