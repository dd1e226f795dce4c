"""What stands between a new version and the line: golden samples, and a run in shadow."""

import shutil

import dagster as dg
import psutil
import pytest

from benchmarks.line import Server
from coach_pipeline.definitions import defs
from coach_runtime.station.golden_folders import announced_golden_folders
from coach_runtime.station.log.history import kept_images, shadow_totals
from tests.station.support import Cell, health, soon
from tests.stored import LINE, LOG_4, unpack
from tests.support.helpers import coach


@pytest.fixture
def released(home):
    released = unpack(LINE, home)
    shutil.rmtree(released.inspections("plates"))
    return released


def test_a_version_that_misjudges_a_jobs_golden_sample_does_not_serve(released, plates, tmp_path):
    for kind, frame in {"Good": plates.good(), "spots": plates.faulty()}.items():
        (tmp_path / "golden" / kind).mkdir(parents=True)
        (tmp_path / "golden" / kind / "1.png").write_bytes(frame)
        (tmp_path / "golden" / kind / "Thumbs.db").touch()
    cell = Cell(tmp_path, plates, jobs={1: {"top": {"model": "plates", "golden": "golden"}}})
    with cell:
        assert announced_golden_folders(released.folder, "plates") == [tmp_path / "golden"]
        coach("models", "threshold", "plates", 0.001)
        (problem,) = soon(lambda: health(cell.server)["problems"])
        assert f"The good {tmp_path}/golden/Good/1.png is rejected" in problem
        assert [cell.plc.inspect().verdict for _ in range(2)] == ["ok", "nok"]
    assert "may not serve" in coach("serve", "--station", cell.file, "--port=0").stderr


def test_the_stored_golden_folders_open(home):
    assert [
        path.name for path in announced_golden_folders(unpack(LOG_4, home).folder, "plates")
    ] == ["golden"]


def test_a_candidate_in_shadow_changes_no_verdict_and_its_disagreements_show(released, plates):
    coach("models", "threshold", "plates", 0.001)
    coach("models", "rollback", "plates")
    log, strict = released.inspections("plates"), released.registry("plates").path(2)
    with Server(log, "plates", "--shadow", strict, "--keep-every=1000") as server:

        def send(name, frame, verdict="ok"):
            assert server.ask(f"/inspect?part_id={name}", frame)[1]["verdict"] == verdict

        send("spot", plates.faulty(), "nok")
        send("first", plates.good())
        send("plain", plates.good())
        soon(lambda: [(one["same"], one["would_reject"]) for one in shadow_totals(log)] == [(1, 2)])
        found, _ = server.ask("/parts?disagreements=true")[1]["parts"]
        (other,) = server.ask(f"/part?id={found['id']}")[1]["disagreements"]
        assert (found["part_id"], other["verdict"]) == ("plain", "nok")
        assert kept_images(log)[0].name == "3-ok.png"

        children = psutil.Process(server.process.pid).children()
        workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        for worker in workers:
            worker.suspend()
        for number in range(70):
            send(number, plates.good())
        assert shadow_totals(log)[0]["skipped"] == 6
        for worker in workers:
            worker.kill()
        soon(lambda: shadow_totals(log)[0]["skipped"] == 70)
        send("after", plates.good())
        soon(lambda: shadow_totals(log)[0]["would_reject"] == 3)
        assert soon(lambda: server.ask("/shift")[0] == 200)
        children = psutil.Process(server.process.pid).children()
        server.process.kill()
        soon(lambda: not any(one.is_running() and one.status() != "zombie" for one in children))

    instance = dg.DagsterInstance.ephemeral()
    instance.add_dynamic_partitions("datasets", ["plates"])
    with dg.partition_loading_context(dynamic_partitions_store=instance):
        context = dg.build_sensor_context(instance, definitions=defs)
        (request,) = defs.resolve_sensor_def("inspection_logs").evaluate_tick(context).run_requests
    result = defs.resolve_job_def("review_the_line").execute_in_process(
        instance=instance, partition_key="plates", asset_selection=request.asset_selection
    )
    (done,) = result.asset_materializations_for_node("shadow")
    shown = [record.data["part_id"] for record in done.metadata["latest_disagreements"].records]
    assert (done.metadata["would_reject"].value, shown) == (3, ["after", "plain", "first"])
