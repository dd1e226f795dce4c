"""A real station, driven over Modbus as a PLC drives it."""

import base64
import json
import shutil
import sys
import time

import pytest

from benchmarks.line import read_parts
from coach_pipeline.home.exported_folder import export_version
from coach_runtime.station.log.history import drift_windows, kept_images
from tests.station.support import Cell, health, soon
from tests.station.test_watch import WITHOUT_EVENTS
from tests.stored import LINE, unpack
from tests.support.helpers import answer, coach, run


@pytest.fixture(scope="module")
def running(plates, tmp_path_factory):
    model, other = str(plates.model), str(plates.model.parents[1] / "sorted")
    jobs = {1: {"top": model, "side": model}, 2: {"side": other}}
    with Cell(tmp_path_factory.mktemp("cell"), plates, views=("top", "side"), jobs=jobs) as cell:
        yield cell


@pytest.fixture
def cell(running):
    running.plc.acknowledge()
    running.plc.choose_job(1)
    return running


def inspect_good(cell, part_id):
    """Pass over the faulty parts, up to one that is ok."""
    return soon(lambda: (told := cell.plc.inspect(part_id)).verdict == "ok" and told)


def test_each_trigger_gets_one_result_which_stays_until_it_is_acknowledged(cell):
    plc = cell.plc
    assert plc.signals()[:6] == (True, False, False, False, False, False)
    inspect_good(cell, "first")
    before = plc.signals().result_count
    plc.name_part("Gehäuse 7", "L-1")
    plc.trigger()
    assert plc.wait_for_result()[:3] == ("nok", 1, before + 1)
    assert cell.row("Gehäuse 7", "verdict, job, lot, view, acknowledged") == (
        "nok",
        1,
        "L-1",
        "top",
        None,
    )
    assert plc.signals()[:6] == (True, False, True, False, True, False)
    plc.acknowledge()
    assert plc.signals()[:6] == (True, False, False, False, False, False)
    soon(lambda: cell.row("Gehäuse 7", "acknowledged")[0])

    (part,) = answer("trace", "Gehäuse 7", "--log", cell.server.folder)["inspections"]
    assert [(view["view"], view["verdict"]) for view in part["views"]] == [
        ("top", "nok"),
        ("side", "ok"),
    ]
    assert part["views"][0]["result"]["regions"]
    shown = coach("trace", part["views"][1]["image"], "--log", cell.server.folder).stdout
    assert all(words in shown for words in ("1, lot L-1", "side: ok.", "Acknowledged at"))


def test_a_trigger_that_is_held_counts_once(cell):
    before = cell.plc.signals().result_count
    for level in (1, 1, 1, 0):
        cell.plc._client.write_coils(0, [bool(level), False])
    assert cell.plc.wait_for_result().number == before + 1


def test_an_unacknowledged_ok_is_never_the_next_parts(cell):
    inspect_good(cell, "before")
    cell.plc.inspect()
    cell.plc.trigger()
    assert cell.plc.wait_for_result().verdict == "ok"
    cell.plc.name_part("unlucky")
    cell.plc.trigger()
    assert not cell.plc.signals().ok
    cell.plc.wait_for_result()
    assert cell.plc.signals()[3:6] == (False, True, True)
    assert "not acknowledged" in cell.row("unlucky", "reason")[0]


def test_a_trigger_while_busy_fails_both_parts(cell):
    before = cell.plc.signals().result_count
    with cell.model_that_will("stall"):
        for name in ("one", "two"):
            cell.plc.name_part(name)
            cell.plc.trigger()
        assert cell.plc.signals()[1:4] == (True, False, False)
    assert cell.plc.wait_for_result()[:3] == ("error", 1, before + 2)
    assert all("was busy" in cell.row(name, "reason")[0] for name in ("one", "two"))


def test_a_crash_and_a_frozen_camera_are_errors(cell):
    with cell.model_that_will("crash"):
        assert cell.plc.inspect("crashed").verdict == "error"
    assert "has crashed" in cell.row("crashed", "reason")[0]
    inspect_good(cell, "again")
    shutil.copy(cell.folder / "side/0.png", cell.folder / "side/0b.png")
    for number in range(10):
        cell.plc.inspect(f"frozen {number}")
    (cell.folder / "side/0b.png").unlink()
    assert sum("may be frozen" in reason for (reason,) in cell.server.logged("reason")) == 2


def test_the_job_changes_and_an_unknown_one_is_never_the_previous_model(cell):
    plc = cell.plc
    plc.choose_job(2)
    assert plc.inspect("other").job == 2
    (part,) = soon(
        lambda: [
            p
            for p in answer("trace", "other", "--log", cell.server.folder)["inspections"]
            if p["views"]
        ]
    )
    assert [(view["view"], view["model"]["name"]) for view in part["views"]] == [("side", "sorted")]
    plc.choose_job(9)
    signals = plc.signals()
    assert (signals.ready, signals.error, signals.job) == (False, True, 0)
    assert (plc.inspect("unknown").verdict, cell.row("unknown", "job")) == ("error", (9,))
    assert "There is no job 9" in coach("trace", "unknown", "--log", cell.server.folder).stdout
    assert not health(cell.server)["can_judge"]
    beats = {time.sleep(0.1) or plc.signals().heartbeat for _ in range(13)}
    plc.choose_job(1)
    assert len(beats) == 1
    plc.wait_until(lambda now: now.ready and not now.error and now.heartbeat not in beats)


def test_http_callers_send_views_and_name_the_job(cell, plates, tmp_path):
    server = cell.server
    views = {"top": plates.good(), "side": plates.faulty()}
    body = {name: base64.b64encode(image).decode() for name, image in views.items()}
    status, told = server.ask("/inspect?part_id=H&lot=7", json.dumps(body))
    assert (status, told["verdict"], told["view"], told["job"], told["logged"]) == (
        200,
        "nok",
        "side",
        1,
        True,
    )
    assert [view["verdict"] for view in told["views"].values()] == ["ok", "nok"]
    for name in views:
        (tmp_path / name).write_bytes(plates.good())
    form = [word for name in views for word in ("-F", f"{name}=@{tmp_path / name}")]
    done = run("curl", "-s", "--noproxy", "*", *form, "-F", "job=1", f"{server.url}/inspect")
    assert json.loads(done.stdout)["verdict"] == "ok"
    assert server.ask("/inspect?job=2", plates.good())[1]["job"] == 2
    for path, words in (("/inspect", "has the views top, side"), ("/inspect?job=3", "no job 3")):
        status, refusal = server.ask(path, plates.good())
        assert (status, refusal["verdict"], words in refusal["reason"]) == (400, "error", True)


def test_a_missed_deadline_gives_error_and_never_a_late_ok(plates, tmp_path):
    with Cell(tmp_path, plates, deadline_ms=1500) as cell:
        with cell.model_that_will("stall"):
            assert cell.plc.inspect("late").verdict == "error"
            assert (cell.plc.signals().ready, health(cell.server)["can_judge"]) == (False, False)
            assert cell.plc.inspect("next").verdict == "error"
            status, told = cell.server.ask("/inspect", plates.good())
            assert (status, told["verdict"], "1500 ms" in told["reason"]) == (200, "error", True)
        signals = cell.plc.wait_until(lambda signals: signals.ready)
        assert (signals.result_valid, signals.ok, signals.result_count) == (False, False, 2)
        assert cell.plc.inspect().verdict == "nok"
    assert "deadline of 1500 ms" in cell.row("late", "reason")[0]
    assert [verdict for (verdict,) in cell.server.logged("verdict")] == ["error"] * 3 + ["nok"]


def test_a_promotion_takes_effect_and_the_dataset_hears_of_its_parts(plates, home, tmp_path):
    stored = unpack(LINE, home)
    shutil.rmtree(stored.inspections("plates"))
    log = stored.inspections("line2")
    cell = Cell(tmp_path, plates, "--log", log, jobs={1: {"top": "plates"}})
    with cell:
        assert [cell.plc.inspect().verdict for _ in range(50)] == ["ok", "nok"] * 25
        assert coach("models", "threshold", "plates", "0.999").exit_code == 0
        soon(lambda: health(cell.server)["model_version"] == 2)
        assert cell.plc.inspect("new").verdict == "ok"
    assert read_parts(log, "model_version")[-2:] == [(1,), (2,)]
    assert stored.logs("plates")[0] == log
    assert log not in stored.logs("sorted")
    assert (len(drift_windows(log, 9, "plates")), drift_windows(log, 9, "sorted")) == (1, [])
    assert (len(kept_images(log, "plates")) > 9, kept_images(log, "sorted")) == (True, [])


def test_an_exported_folder_is_a_station_without_coach_or_unix(plates, home, tmp_path):
    export_version(unpack(LINE, home).registry("plates"), 1, folder := tmp_path / "exported")
    command = [sys.executable, "-I", "-c", WITHOUT_EVENTS, folder]
    with Cell(tmp_path, plates, command=command, jobs={1: {"top": "exported"}}) as cell:
        assert [cell.plc.inspect().verdict for _ in range(2)] == ["ok", "nok"]
    assert not any(path.is_symlink() for path in folder.rglob("*"))
