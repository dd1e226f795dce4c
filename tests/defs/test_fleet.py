"""`coach fleet`: real PostgreSQL, Redis, daemon, podman and two workers."""

import json
import re
import shutil
import signal
import time

import dagster as dg
import psutil
import pytest

from benchmarks.deployment import FINISHED, Deployment
from coach_pipeline.datasets.sudoku import write_sudoku
from coach_pipeline.defs.fleet import membership
from coach_pipeline.defs.fleet.services import POSTGRES, REDIS, local_variables
from coach_pipeline.defs.instance import open_instance
from coach_pipeline.home.layout import Home
from coach_pipeline.training.run_folder import Run
from tests.stored import FORMATS
from tests.support.helpers import BIN, TINY_TRM, coach, read_json, run, wait_until

pytestmark = [pytest.mark.podman, pytest.mark.fleet]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Its home has the dagster.yaml of an earlier release."""
    params = TINY_TRM | {"num_epochs": 2, "learning_rate": 0.01}
    settings = {"model": "trm", "runner": "podman", "settle_seconds": 1, "params": params}
    home = tmp_path_factory.mktemp("fleet") / "home"
    (home / "datasets").mkdir(parents=True)
    (home / "fleet").mkdir()
    shutil.copy(FORMATS / "fleet-a04d4c9.yaml", home / "fleet/dagster.yaml")
    (home / "coach.yaml").write_text(json.dumps(settings))
    with Deployment(home, home.with_name("log"), "fleet") as deployment:
        wait_until(lambda: deployment.ticks("dataset_folders"), 300)
        yield deployment


def workers(fleet):
    children = (p for p in psutil.Process(fleet.process.pid).children() if p.status() != "zombie")
    return [process for process in children if "worker" in process.cmdline()]


@pytest.fixture
def variables(fleet):
    return variables_of(fleet)


def variables_of(fleet):
    lines = local_variables(Home(fleet.home)).read_text().splitlines()
    return dict(line.split("=", 1) for line in lines)


def drop(fleet, name, settings, size=32):
    write_sudoku(hidden := fleet.home / "datasets" / f".{name}", train=size, held_out=8)
    (hidden / "coach.yaml").write_text(json.dumps(settings))
    hidden.rename(hidden.with_name(name))


def finished(fleet, count, name):
    def runs():
        found = fleet.runs(name)
        return found if sum(one["status"] in FINISHED for one in found) >= count else time.sleep(1)

    return wait_until(runs, 900)


def workers_of(fleet, run_id, step):
    with open_instance(Home(fleet.home)) as instance:
        events = [e.dagster_event for e in instance.all_logs(run_id) if e.step_key == step]
    data = [event.engine_event_data.metadata for event in events if event and event.is_engine_event]
    return [one["Celery worker"].value.split("@")[0] for one in data if "Celery worker" in one]


@pytest.fixture(scope="module")
def long_runs(fleet):
    """Three datasets that are dropped at once, and would train for ever. Two have a worker."""
    endless = {"promote": False, "params": {"num_epochs": 10**6, "early_stop_patience": 0}}
    for number in range(3):
        drop(fleet, f"long-{number}", endless, size=32 + number)
    return wait_until(lambda: training(fleet, 2), 300)


def training(fleet, count):
    """The long runs' folders, once so many have a checkpoint."""
    runs = [Run(path.parent) for path in fleet.home.glob("runs/long-?/*/checkpoint.pt")]
    return runs if len(runs) >= count else None


def dagster_run(fleet, folder):
    (only,) = fleet.runs(folder.folder.parent.name)
    return only


def terminate(fleet, folder):
    fleet.terminate(dagster_run(fleet, folder)["id"])
    assert [one["status"] for one in finished(fleet, 1, folder.folder.parent.name)] == ["CANCELED"]
    wait_until(lambda: not folder.is_at_work)
    assert folder.folder.name not in run("podman", "ps", "--all", "--format=json").stdout


def test_datasets_dropped_at_once_get_one_run_each_and_share_the_workers(fleet, long_runs):
    names = sorted(one["tags"]["dagster/partition"] for one in fleet.runs())
    assert names == ["long-0", "long-1", "long-2"]
    ids = [dagster_run(fleet, folder)["id"] for folder in long_runs]
    trainers = sorted(workers_of(fleet, id_, "training_run") for id_ in ids)
    assert trainers == [["worker-1"], ["worker-2"]]
    assert not list(fleet.home.rglob("*.db"))


def test_terminate_reaches_the_container_and_its_worker_takes_the_waiting_run(fleet, long_runs):
    terminate(fleet, long_runs[0])
    earlier = [one.folder for one in long_runs]
    (third,) = (r for r in wait_until(lambda: training(fleet, 3), 300) if r.folder not in earlier)
    terminate(fleet, third)


def test_a_killed_workers_run_resumes_from_its_checkpoint(fleet, long_runs):
    folder = long_runs[1]
    name = folder.folder.parent.name
    run_id = dagster_run(fleet, folder)["id"]
    (first,) = workers_of(fleet, run_id, "training_run")
    (victim,) = (process for process in workers(fleet) if f"--name={first}" in process.cmdline())
    for process in [victim, *victim.children(recursive=True)]:
        process.send_signal(signal.SIGKILL)

    def resumed_at():
        return re.findall(r"Going on from step (\d+)", (folder.folder / "events.jsonl").read_text())

    assert int(wait_until(resumed_at, 300)[0]) > 0
    assert coach("control", folder.folder, "stop").exit_code == 0
    assert [one["status"] for one in finished(fleet, 1, name)] == ["SUCCESS"]
    assert len(workers_of(fleet, run_id, "training_run")) == 2
    wait_until(lambda: len(workers(fleet)) == 2)  # The fleet has started it again.
    assert list(fleet.home.glob(f"runs/{name}/*/")) == [folder.folder]
    assert read_json(folder.folder / "model.json")["recipe"] == "trm"
    assert folder.has("metrics.json")


def test_a_sweep_runs_its_trials_on_the_workers_and_gates_only_the_winner(fleet):
    drop(fleet, "swept", {"auto_train": False})
    command = ["sweep", "swept", "--trials=2", "--range=learning_rate=1e-3..0.03:log", "--json"]
    done = run(BIN / "coach", *command, "--set=promote=true", COACH_HOME=fleet.home)
    assert done.returncode in (0, 3), done.stderr  # The gate may refuse so short a training.
    result = json.loads(done.stdout)
    assert done.returncode == (0 if result["promoted"] else 3)
    assert "2 at a time" in done.stderr
    assert result["best"]["score"] == max(trial["score"] for trial in result["trials"])
    assert [str(path.parent) for path in fleet.home.glob("runs/swept/*/gate.json")] == [
        result["run_dir"]
    ]
    runs = {one["tags"].get("coach/trial"): one for one in fleet.runs("swept")}
    assert {name: one["status"] for name, one in runs.items()} == dict.fromkeys(
        ["1", "2", "winner"], "SUCCESS"
    )
    assert all(workers_of(fleet, one["id"], "training_run") for one in runs.values())


def test_doctor_sees_the_fleet(fleet, monkeypatch):
    monkeypatch.setenv("COACH_HOME", str(fleet.home))
    checks = {c["name"]: c for c in json.loads(coach("doctor", "--json").stdout)["checks"]}
    assert {checks[name]["status"] for name in ("postgresql", "redis", "shared home")} == {"ok"}
    assert checks["workers"]["message"].startswith("2 slot(s) for gpu steps")


def test_a_worker_without_the_shared_home_or_the_image_takes_no_work(
    fleet, variables, home, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    refused = coach("worker", "--queue=gpu")
    assert (refused.exit_code, f"Mount that at {fleet.home}" in refused.stderr) == (1, True)
    assert not home.exists()
    (home / "fleet").mkdir(parents=True)
    shutil.copy(fleet.home / "fleet/home.json", home / "fleet")
    assert "A copy will not do" in coach("worker", "--queue=cpu").stderr

    monkeypatch.setenv("COACH_HOME", str(fleet.home))
    monkeypatch.setattr(membership, "image_tag", lambda *_: "localhost/absent")
    assert (
        "lacks the image localhost/absent. Run `coach image build trm`"
        in coach("worker", "--queue=gpu").stderr
    )


@pytest.mark.parametrize(("variable", "service"), [(POSTGRES, "PostgreSQL"), (REDIS, "Redis")])
def test_a_service_that_refuses_is_named_and_its_password_is_not(
    fleet, variables, variable, service, sudoku, home, monkeypatch
):
    variables[variable] = re.sub(r":\w+@", ":hunter2@", variables[variable])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for command in (["train", sudoku], ["sweep", sudoku], ["worker", "--queue=cpu"], ["init"]):
        refused = coach(*command)
        assert (refused.exit_code, f"Cannot use {service} at 127.0.0.1:" in refused.stderr) == (
            1,
            True,
        )
        assert "hunter2" not in refused.output
    assert not home.exists()


def test_a_dagster_home_on_sqlite_is_refused_and_the_fleets_keeps_its_connection(
    fleet, tmp_path, monkeypatch
):
    monkeypatch.setenv("COACH_HOME", str(fleet.home))
    with open_instance(Home()) as instance:
        sessions = set()
        for connect in (instance.run_storage.connect, instance.event_log_storage.index_connection):
            with connect() as connection:
                sessions.add(connection.exec_driver_sql("select pg_backend_pid()").scalar())
    assert len(sessions) == 1
    (tmp_path / "dagster.yaml").touch()
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    drop(fleet, "by-hand", {"auto_train": False})
    assert "not on PostgreSQL" in coach("train", fleet.home / "datasets/by-hand").stderr


def test_init_upgrades_a_dagster_home_that_then_opens(fleet, tmp_path, monkeypatch):
    shutil.copy(FORMATS / "fleet-37e6f2b.yaml", tmp_path / "dagster.yaml")
    monkeypatch.setenv("COACH_HOME", str(fleet.home))
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    assert coach("init").exit_code == 0
    with dg.DagsterInstance.from_config(str(tmp_path)) as instance:
        assert instance.get_runs_count() == len(fleet.runs())


def test_the_fleet_listens_on_loopback_alone_and_leaves_nothing_running(fleet):
    """It stops the fleet, so it comes last."""
    variables = variables_of(fleet)
    parts = psutil.Process(fleet.process.pid).children(recursive=True)
    pids, sockets = {part.pid for part in parts}, psutil.net_connections()
    listening = {one.laddr for one in sockets if one.status == "LISTEN" and one.pid in pids}
    assert (len(listening), {address.ip for address in listening}) == (4, {"127.0.0.1"})
    assert local_variables(Home(fleet.home)).stat().st_mode & 0o077 == 0
    fleet.process.terminate()
    assert fleet.process.wait(120) == 0
    assert not [p for p in psutil.wait_procs(parts, timeout=15)[1] if p.status() != "zombie"]

    refused = run(BIN / "coach", "worker", "--queue=cpu", COACH_HOME=fleet.home, **variables)
    assert (refused.returncode, "Cannot use PostgreSQL" in refused.stderr) == (1, True)
