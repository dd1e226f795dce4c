"""Two datasets that are served and retrained at once, under one real `coach ui`."""

import io
import json
import os
import shutil
import time
from contextlib import ExitStack

import dagster as dg
import pytest
from PIL import Image

from benchmarks.browser import chromium
from benchmarks.deployment import FINISHED, Deployment
from benchmarks.line import Server
from coach_pipeline import RunContext
from coach_pipeline.contract.events import ignore
from coach_pipeline.defs.instance import dagster_home
from coach_pipeline.home.layout import Home
from coach_pipeline.training.device_queue import acquire_device
from tests.support.helpers import ROOT, read_json, wait_until, write_settings

DIMMED, STRICT = "hinges", "brackets"
BARELY = {"num_epochs": 1, "epoch_size": 8, "learning_rate": 1e-12}
OWN_SETTINGS = {
    # It repeats version 1's training. Any further step moves batch norm's statistics, and the AP.
    DIMMED: {"goal": "escapes <= 20%"},
    STRICT: {"min_score": 0.999, "start_from": "current", "params": BARELY},
}


@pytest.fixture
def two(compact_run, home):
    """A home in which each has a live version, and data that is due for a run."""
    params = read_json(compact_run.home / "coach.yaml")["params"] | {"precisions": []}
    write_settings(home, runner="local", processes=1, settle_seconds=0, params=params)
    for name, settings in OWN_SETTINGS.items():
        shutil.copytree(compact_run.home / "models/scratches", home / "models" / name, True)
        folder = shutil.copytree(compact_run.dataset, home / "datasets" / name)
        write_settings(folder, **settings)
    path = dagster_home(Home()) / "dagster.yaml"
    path.write_text(path.read_text().replace("limit: 3", "limit: 2"))  # So the two fill the queue.
    return Home()


def frames(dataset, light):
    """Return a window's worth of parts, which are like the training images but for their light."""
    photos = sorted(path for path in dataset.glob("train/**/*.jpg"))
    bodies = []
    for number in range(50):
        image = Image.open(photos[number % len(photos)]).point(lambda level: level * light)
        image.save(file := io.BytesIO(), "JPEG", quality=95 - number // len(photos))
        bodies.append(file.getvalue())
    return bodies


def send(server, bodies):
    return [server.ask("/inspect", body) for body in bodies]


def checked(ui, asset):
    """Return the datasets that pass the asset's check and those that fail it, as the UI asks."""
    statuses = "... on AssetCheckDefaultPartitionStatuses { succeededPartitions failedPartitions }"
    checks = f"... on AssetChecks {{ checks {{ partitionStatuses {{ {statuses} }} }} }}"
    node = f"... on AssetNode {{ assetChecksOrError {{ {checks} }} }}"
    found = ui.ask(f'{{ assetNodeOrError(assetKey: {{path: ["{asset}"]}}) {{ {node} }} }}')
    (check,) = found["assetNodeOrError"]["assetChecksOrError"]["checks"]
    return list(check["partitionStatuses"].values())


def shown(home, asset):
    with dg.DagsterInstance.from_config(str(home.dagster)) as instance:
        event = instance.get_latest_materialization_event(dg.AssetKey(asset))
    return {k: v.value for k, v in event.asset_materialization.metadata.items()} if event else {}


def trainings(ui):
    return [run["status"] for run in ui.runs() if run["tags"].get("coach/training") in OWN_SETTINGS]


def take_screenshots(ui, home):
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 820})
        page.goto(f"{ui.url}/assets/status")
        page.get_by_text("failing [1]").wait_for()
        page.screenshot(path=ROOT / "docs/ui.png")
        page.goto((home.registry(DIMMED).current / "report.html").as_uri())
        page.locator(".verdict").screenshot(path=ROOT / "docs/report.png")


def test_each_keeps_its_own_state_and_a_drift_alarm_waits_for_no_training(
    two, compact_run, tmp_path, webhook
):
    usual = frames(compact_run.dataset, light=1)
    with ExitStack() as stack:
        ui = stack.enter_context(Deployment(two.folder, tmp_path / "log"))
        servers = {n: stack.enter_context(Server(two.inspections(n), n)) for n in OWN_SETTINGS}
        with acquire_device(RunContext(".", cache_dir=two.cache), "a long training", ignore):
            wait_until(lambda: trainings(ui) == ["STARTED"] * 2, 300)
            send(servers[DIMMED], frames(compact_run.dataset, light=0.65))
            wait_until(lambda: (two.batches(DIMMED) / "1").exists(), 300)
            send(servers[STRICT], usual)
            wait_until(lambda: checked(ui, "drift") == [[STRICT], [DIMMED]], 300)
            assert DIMMED in shown(two, "drift")["other_alarms"]
            assert trainings(ui) == ["STARTED"] * 2

        answers = []

        def serves_until_trained():
            # Tried by hand, so that one image again and again is no drift.
            answers.extend(s.ask("/inspect?by_hand=true", usual[0]) for s in servers.values())
            time.sleep(1)  # Or the servers would take a core from the trainers.
            return set(trainings(ui)) <= set(FINISHED)

        wait_until(serves_until_trained, 600)
        assert {(status, answer["verdict"]) for status, answer in answers} == {(200, "ok")}
        assert trainings(ui) == ["SUCCESS"] * 2
        assert checked(ui, "promoted_model") == [[DIMMED], [STRICT]]
        wait_until(lambda: servers[DIMMED].ask("/health")[1]["model_version"] == 2)
        assert servers[STRICT].ask("/health")[1]["model_version"] == 1

        (two.datasets / "broken.zip").write_text("not a zip file")
        wait_until(lambda: shown(two, "status").get("failing [1]") == "broken", 300)
        if os.environ.get("SCREENSHOTS"):
            take_screenshots(ui, two)
    *by_state, broken, dimmed, strict = shown(two, "status").values()
    assert by_state == ["broken", DIMMED, STRICT, "broken", f"{DIMMED}, {STRICT}"]
    assert broken.startswith(f"FAILING: {two.datasets / 'broken.zip'} cannot be unpacked")
    assert (dimmed.startswith("DRIFTING: The images are darker"), "Version 2" in dimmed) == (1, 1)
    assert (strict.startswith("REFUSED:"), "min_score" in strict, "Version 1" in strict) == (
        1,
        1,
        1,
    )
    assert [path.name for path in two.folder.glob("review/*/[0-9]*")] == ["1"]
    events = sorted((call["event"], call["dataset"]) for call in webhook)
    wanted = [("drifted", DIMMED), ("failed", "broken"), ("promoted", DIMMED), ("refused", STRICT)]
    assert events == wanted, json.dumps(webhook)
