"""The gate, the registry and their commands, on real models."""

import json
import random
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from html import unescape

import dagster as dg
import pytest

from coach_pipeline import Epoch, load_model
from coach_pipeline.home.cleaning import clean
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.project import Project
from coach_pipeline.stages.promotion import promote
from coach_pipeline.training.run_folder import Run
from coach_runtime.models.manifest import Manifest
from tests.support.helpers import (
    answer,
    coach,
    edit_labels,
    read_json,
    train_in_process,
    write_settings,
)
from tests.support.sharing import isolated_home

NAME = "scratches"


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory, compact_run):
    """The same home, after its training labels were dealt out to the wrong images."""
    with isolated_home(tmp_path_factory.mktemp("gate")) as home:
        compact_run.copy_to(home)
        shutil.rmtree(home / "cache/predictions")
        folder = home / "datasets" / NAME
        folder.unlink()
        shutil.copytree(compact_run.dataset, folder)
        with edit_labels(folder) as coco:
            for key in ("image_id", "category_id"):
                values = [annotation[key] for annotation in coco["annotations"]]
                random.Random(key).shuffle(values)
                for annotation, value in zip(coco["annotations"], values, strict=True):
                    annotation[key] = value
        write_settings(home, model_params={"compact": {"precisions": []}})
        return train_in_process(folder)


@pytest.fixture
def registry(shuffled, home):
    shuffled.copy_to(home)
    return Home().registry(NAME)


def test_shuffled_labels_are_refused_and_current_is_untouched(shuffled, compact_run):
    assert (compact_run.result["promoted"], shuffled.result["promoted"]) == (True, False)
    assert "is below version 1" in shuffled.result["gate"]
    current = shuffled.home / "models" / NAME / "current"
    for name in ("model.json", "model.onnx", "model.onnx_data"):
        assert (current / name).read_bytes() == (compact_run.folder / name).read_bytes()
    rival = read_json(shuffled.folder / "gate.json")["current"]
    assert rival["now"]["overall"]["ap"] == compact_run.result["metrics"]["ap"]
    with dg.DagsterInstance.from_config(str(shuffled.home / "dagster")) as instance:
        assert instance.get_runs(limit=1)[0].is_success
        (seen,) = instance.fetch_observations(dg.AssetKey("promoted_model"), 9).records
    first, *_ = seen.asset_observation.metadata.values()
    assert "was not promoted. Version 1 stays current" in first.value


def test_the_report_the_gate_and_the_check_agree(shuffled, compact_run):
    reasons, page = (
        shuffled.result["reasons"],
        unescape((shuffled.folder / "report.html").read_text()),
    )
    with dg.DagsterInstance.from_config(str(shuffled.home / "dagster")) as instance:
        key = dg.AssetCheckKey(dg.AssetKey("promoted_model"), "passes_gate")
        check = instance.get_latest_asset_check_evaluation_record(key).evaluation
    assert (bool(reasons), check.passed, "verdict bad" in page) == (True, False, True)
    for text in (page, shuffled.result["metrics"]["verdict"], check.metadata["decision"].value):
        assert all(reason in text for reason in reasons)
    assert "it did not go live. Version 1 stays current." in page
    for folder in (compact_run.folder, compact_run.home / "models" / NAME / "current"):
        assert "It went live as version 1." in (folder / "report.html").read_text()
    assert compact_run.result["reasons"] == []


def test_promotion_by_hand_needs_force_and_a_rollback_sticks(registry, shuffled, webhook):
    refused = coach("models", "promote", NAME)
    assert (refused.exit_code, registry.current_number()) == (1, 1)
    assert answer("models", "promote", NAME, shuffled.folder.name, "--force")["version"] == 2
    assert answer("models", "rollback", NAME)["version"] == 1
    assert "no earlier version" in coach("models", "rollback", NAME).stderr
    assert "version 2, which was rolled back" in coach("models", "promote", NAME).stdout
    assert [call["event"] for call in webhook] == ["refused", "promoted", "promoted", "refused"]
    assert webhook[0]["reasons"] == shuffled.result["reasons"]
    assert (
        "It went live as version 2, past the gate" in (registry.path(2) / "report.html").read_text()
    )
    versions = answer("models", "list")["models"]
    assert [(v["current"], v["forced"], v["rolled_back"]) for v in versions] == [
        (True, False, False),
        (False, True, True),
    ]
    (registry.path(2) / "model.onnx").unlink()
    assert "model.onnx is missing" in coach("models", "promote", NAME, "2").stderr
    assert registry.current_number() == 1


def test_a_rolled_back_versions_reports_say_so_until_it_is_live_again(registry, shuffled):
    answer("models", "promote", NAME, "--force")
    run_dir = Home().runs(NAME) / shuffled.folder.name
    reports = [folder / "report.html" for folder in (registry.path(2), run_dir)]
    before = [path.read_text() for path in reports]
    answer("models", "rollback", NAME, "--reason", "<b>Escapes")
    for path in reports:
        banner = re.search("<body>(.*)", path.read_text())[1]
        assert re.search("Version 2 is not live.* to version 1 .*&lt;b&gt;Escapes", banner)
    answer("models", "promote", NAME, "2")
    assert [path.read_text() for path in reports] == before


def promote_with(run, **settings):
    project = Project(Home(), NAME, settings)
    return promote(project.activate(project.find_run(run.folder.name)), project.registry)


def test_the_live_model_stays_live_under_a_stricter_gate_and_its_report_says_so(compact_run, home):
    promotion = promote_with(compact_run.copy_to(home), min_score=0.999)
    page = promotion.report.read_text()
    assert ("Not yet" in page, "It was live already, as version 1" in page) == (True, True)


def test_a_model_that_was_rolled_back_stays_out_whatever_its_thresholds(registry, shuffled):
    answer("models", "promote", NAME, "--force")
    answer("models", "rollback", NAME)
    promotion = promote_with(shuffled, goal="recall >= 0.01")
    assert "It is the model of version 2, which was rolled back." in promotion.reasons
    assert read_json(promotion.run_dir / "model.json") != read_json(registry.path(2) / "model.json")


def test_a_missed_goal_is_a_reason_to_refuse_unless_it_is_allowed(registry, shuffled):
    goal = "precision >= 1 and escapes <= 1%"
    assert "misses the goal" in promote_with(shuffled, goal=goal).message
    assert "misses the goal" not in promote_with(shuffled, goal=goal, allow=["missed_goal"]).message


def test_a_new_goal_makes_a_new_version_without_training(registry, compact_run):
    assert promote_with(compact_run, goal="precision >= 0.01").version == 2
    old, new = (Manifest.read(registry.path(number)) for number in (1, 2))
    changed = {name for name, _ in old.hashes.items() ^ new.hashes.items()}
    assert changed == {"profile.npz"}  # It holds valid's scores at the thresholds.
    assert old.fields["thresholds"] != new.fields["thresholds"]


def test_a_reader_never_sees_a_mixed_model_through_100_switches(registry):
    answer("models", "promote", NAME, "--force")
    done, seen = threading.Event(), []

    def read():
        while not done.is_set():
            seen.append(load_model(registry.current).folder.path)  # Checks every hash.

    with ThreadPoolExecutor() as pool:
        reader = pool.submit(read)
        try:
            for _ in range(50):
                registry.roll_back()
                registry.make_current(2)
        finally:
            done.set()
    reader.result()
    assert set(seen) == {registry.path(1), registry.path(2)}


def test_runs_are_listed_shown_and_compared(registry, shuffled, compact_run):
    ids = [compact_run.folder.name, shuffled.folder.name]
    runs = answer("runs", "list")["runs"]
    assert [(r["run"], r["status"]) for r in runs] == [(ids[0], "promoted"), (ids[1], "refused")]
    assert "is below version 1" in coach("runs", "show", NAME).stdout
    compared = answer("runs", "compare", *ids)
    assert compared["scores"]["ap"] == [r.result["metrics"]["ap"] for r in (compact_run, shuffled)]
    assert set(compared["differences"]) == {"status", "dataset_fingerprint", "precisions"}
    assert "The data differs" in coach("runs", "compare", *ids).stdout


def test_clean_spares_what_is_promoted_running_or_named(registry, home, shuffled):
    runs = home / "runs" / NAME
    old, named = (shutil.copytree(shuffled.folder, runs / f"2020010{n}") for n in (1, 2))
    (home / "coach.yaml").write_text(f"params: {{checkpoint: runs/{NAME}/{named.name}}}")
    with Run(old).locked():
        assert not answer("clean", "--cache")["removed"]
    before = set(home.glob("[mr]*/*/*"))
    assert answer("clean", "--dry-run")["removed"] == [str(old)]
    assert answer("clean", "--keep=0", "--cache")["bytes"] > 10**6
    assert before - set(home.glob("[mr]*/*/*")) == {old}
    assert not list((home / "cache").iterdir())
    assert load_model(registry.current)


def test_clean_leaves_a_run_that_is_waiting_to_be_promoted(registry, home, shuffled, monkeypatch):
    old, removed = shutil.copytree(shuffled.folder, home / "runs" / NAME / "20200101-old"), []

    def clean_meanwhile(*arguments):
        removed.extend(clean(Home(), 0, True, False))
        return promote(*arguments)

    monkeypatch.setattr("coach_pipeline.stages.promotion.promote", clean_meanwhile)
    assert answer("models", "promote", NAME, old.name, "--force")["version"] == 2
    assert not removed


def test_a_run_whose_images_are_gone_can_still_be_forced(registry, home, shuffled):
    shutil.rmtree(home / "cache/predictions")
    run = home / "runs" / NAME / shuffled.folder.name
    (run / "evaluation.json").unlink()
    (run / "dataset.json").write_text(
        (run / "dataset.json").read_text().replace('"path":"/', '"path":"/gone/')
    )
    (run / "job.json").write_text(
        json.dumps(read_json(run / "job.json") | {"dataset_sha256": None})
    )
    assert "Cannot read /gone/" in coach("models", "promote", NAME).stderr
    assert "cannot be evaluated again" in answer("models", "promote", NAME, "--force")["message"]
    assert load_model(registry.current).manifest == read_json(run / "model.json")


def test_a_retrain_starts_from_the_current_model_but_only_once(registry, compact_run, shuffled):
    params = shuffled.params | {"learning_rate": 1e-9, "num_epochs": 1, "epoch_size": 4}
    project, events = Project(Home(), NAME, {"start_from": "current", "params": params}), []
    project.emit = events.append
    run = project.train()
    (epoch,) = (event for event in events if isinstance(event, Epoch))
    # Not exactly: batch norm's statistics move at any rate. From the base, it would be about 0.
    assert epoch.metrics["ap"] == pytest.approx(compact_run.result["metrics"]["ap"], abs=0.05)
    assert (run.folder / "initial.pt").read_bytes() == (registry.current / "model.pt").read_bytes()
    answer("models", "promote", NAME, shuffled.folder.name, "--force")
    assert project.train() == run
