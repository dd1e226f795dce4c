"""One `coach ui`, with its real daemon, podman and a browser."""

import json
import re
import shutil
import time
from pathlib import Path
from urllib.request import urlopen

import dagster as dg
import pytest
from playwright.sync_api import expect

from benchmarks.browser import chromium
from benchmarks.deployment import FINISHED, Deployment
from coach_pipeline import Compact
from tests.support.helpers import edit_labels, read_json, run, wait_until

pytestmark = [pytest.mark.podman, pytest.mark.weights]

NAME = "-line 3: 'pièces'"
QUICK = {"image_size": 139, "num_epochs": 1, "epoch_size": 200, "time_limit": 0, "precisions": []}


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unattended")
    (folder / "home/datasets").mkdir(parents=True)
    settings = "model: compact\nrunner: podman\nsettle_seconds: 3\ncron: '* * * * *'\n"
    settings += f"processes: 1\nparams: {json.dumps(QUICK)}\n"
    (folder / "home/coach.yaml").write_text(settings)
    with Deployment(folder / "home", folder / "log") as deployment:
        wait_until(lambda: deployment.ticks("dataset_folders"), 180)
        yield deployment


def finished(ui, name, count, seconds=400):
    wait_until(lambda: sum(run["status"] in FINISHED for run in ui.runs(name)) >= count, seconds)
    return ui.runs(name)


def tick_that_says(ui, name, words, since=0):
    def ticks():
        return [tick for tick in ui.ticks(name, since) if words in (tick["skipReason"] or "")]

    return wait_until(ticks, 150)[0]


@pytest.fixture(scope="module")
def first_runs(ui, scratches):
    """Those that a slow copy has given, once one has finished."""
    datasets = ui.home / "datasets"
    (datasets / "broken.zip").write_text("not a zip file")
    shutil.copytree(scratches, datasets / "upload.tmp")
    for source in sorted(filter(Path.is_file, scratches.rglob("*"))):
        target = datasets / NAME / source.relative_to(scratches)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        time.sleep(0.6)  # In all, two ticks, and more than twice the time to settle.
    return finished(ui, NAME, 1)


def test_a_slow_copy_gives_one_run_and_a_model_whatever_lies_beside_it(ui, first_runs):
    assert [run["status"] for run in first_runs] == ["SUCCESS"]
    assert Compact.load(ui.home / "models" / NAME / "current").classes == ["scratch", "pit"]
    assert [run["status"] for run in ui.runs("broken")] == ["FAILURE"]
    assert not ui.runs("upload.tmp")


@pytest.fixture
def earlier(ui, first_runs):
    """How many runs the dataset has had."""
    return len(ui.runs(NAME))


def test_dagster_shows_what_is_out_of_date(ui, first_runs):
    def status():
        asset = '{ assetNodeOrError(assetKey: {path: ["training_run"]}) { ... on AssetNode {'
        return ui.ask(f'{asset} staleStatus(partition: "{NAME}") }} }} }}')["assetNodeOrError"]

    assert status() == {"staleStatus": "FRESH"}
    with dg.DagsterInstance.from_config(str(ui.home / "dagster")) as instance:
        other = {"dagster/data_version": "other data"}
        instance.report_runless_asset_event(
            dg.AssetMaterialization("dataset", partition=NAME, tags=other)
        )
    assert status() == {"staleStatus": "STALE"}


def test_the_ui_also_serves_the_page_that_its_assets_link_to(ui, first_runs):
    url = re.search(r"Sort photos at (\S+)", (ui.home.parent / "log").read_text())[1]
    assert NAME in json.load(urlopen(f"{url}datasets"))


def test_touching_the_files_gives_no_run(ui, earlier):
    tick = tick_that_says(ui, "dataset_folders", "Nothing new", since=time.time())
    for path in (ui.home / "datasets" / NAME).rglob("*"):
        path.touch()
    for words in (f"Waiting for {NAME}", "Nothing new"):
        tick = tick_that_says(ui, "dataset_folders", words, since=tick["timestamp"])
    assert len(ui.runs(NAME)) == earlier


def test_a_changed_label_gives_one_run_and_the_current_model_is_scored_again(ui, earlier):
    with edit_labels(ui.home / "datasets" / NAME, "valid") as coco:
        coco["annotations"][0]["bbox"][0] += 25
    (second,) = finished(ui, NAME, earlier + 1)[earlier:]
    assert (second["status"], second["tags"]["coach/reason"]) == ("SUCCESS", "the data changed")
    verdict = read_json(ui.home / "runs" / NAME / second["tags"]["coach/run"] / "gate.json")
    scores = verdict["current"] and [verdict["current"][key] for key in ("now", "when_promoted")]
    # Training can give the very same model, since no training label changed.
    assert scores[0] != scores[1] if scores else verdict["version"] == 1


@pytest.mark.browser
def test_the_report_opens_from_its_asset_and_the_launchpad_has_an_example(ui, first_runs):
    with chromium() as browser:
        # Under another name, as through a tunnel.
        page = browser.new_page(base_url=ui.url.replace("127.0.0.1", "localhost"))
        page.set_default_timeout(90_000)
        page.goto("/assets/promoted_model")
        with page.expect_popup() as opened:
            page.get_by_role("link", name="/coach/reports/").first.click()
        assert opened.value.url.startswith("http://localhost")
        opened.value.get_by_text("It went live as version").wait_for()
        opened.value.locator("#classes .card").first.wait_for()  # Its script has run.
        assert page.request.get("/coach/reports/..%2Fx/1").text() != opened.value.content()
        page.goto("/assets/evaluation")  # The window is 1280 pixels wide.
        page.get_by_text("next_step").wait_for()
        values = page.locator("[class*=assetEventMetadataScrollContainer]").first
        assert values.evaluate("box => box.scrollWidth <= box.clientWidth + 1")
        page.goto("/locations/coach_pipeline.definitions/jobs/train_and_promote/playground")
        expect(page.locator(".CodeMirror").first).to_contain_text(
            "num_epochs: as in coach.yaml", timeout=90_000
        )


@pytest.mark.browser
def test_a_run_from_the_ui_streams_its_loss_and_terminate_keeps_the_checkpoint(ui, scratches):
    name = "by-hand"
    folder = shutil.copytree(scratches, ui.home / "datasets" / f".{name}")
    own = "params: {num_epochs: 1000, epoch_size: 8, early_stop_patience: 0}"
    (folder / "coach.yaml").write_text(f"auto_train: false\n{own}")
    folder.rename(folder.with_name(name))
    wait_until(lambda: name in str(ui.ask("{ assetNodes { partitionKeys } }")))
    with chromium() as browser:
        page = browser.new_page(base_url=ui.url, viewport={"width": 1400, "height": 850})
        page.set_default_timeout(90_000)
        page.goto("/asset-groups")
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_text("Select a partition or create one").click()
        page.get_by_role("menuitem", name=name).click()
        page.get_by_text("Launch runs to materialize").click()
        page.get_by_role("button", name="Launch 1 run").click()
        (launched,) = wait_until(lambda: ui.runs(name))
        page.goto(f"/runs/{launched['id']}")
        page.get_by_text("live_curve").last.wait_for()
        page.get_by_text("Show Markdown").last.click()
        expect(page.get_by_role("img", name="curves")).to_be_visible()
        assert ui.runs(name)[0]["status"] == "STARTED"
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Terminate").click()
        page.get_by_role("dialog").get_by_role("button", name=re.compile("Terminate")).click()
        assert [run["status"] for run in finished(ui, name, 1)] == ["CANCELED"]
        expect(page.get_by_text("coach train DIR --resume").last).to_be_visible()
    with dg.DagsterInstance.from_config(str(ui.home / "dagster")) as instance:
        events = [entry.dagster_event for entry in instance.all_logs(launched["id"])]
    errors = [getattr(event.event_specific_data, "error", None) for event in events if event]
    assert [error.stack for error in errors if error] == [[]]
    (run_dir,) = (ui.home / "runs" / name).glob("*/")
    assert (run_dir / "checkpoint.pt").exists()
    assert run_dir.name not in run("podman", "ps", "--all", "--format=json").stdout


def test_the_schedule_skips_and_says_why_until_a_setting_changes(ui, earlier):
    unchanged = f"Skipped {NAME}: the data, the settings, the base weights and the trainer are"
    tick = tick_that_says(ui, "retraining", unchanged)
    assert "Skipped broken: " in tick["skipReason"]
    assert len(ui.runs(NAME)) == earlier
    with (ui.home / "coach.yaml").open("a") as settings:
        settings.write("class_margin: 0.1\n")
    (third,) = finished(ui, NAME, earlier + 1)[earlier:]
    assert (third["status"], third["tags"]["coach/reason"]) == ("SUCCESS", "the settings changed")
    assert third["tags"]["dagster/schedule_name"] == "retraining"
    assert len(ui.runs("broken")) == 1
