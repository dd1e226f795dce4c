"""The gate, the registry and their commands, on real models."""

import json
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pytest

from coach_pipeline import Epoch, OwlVit
from coach_pipeline.automation.webhook import notify
from coach_pipeline.contract.events import drain
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.home.layout import Home
from coach_pipeline.pipeline.evaluation import report_on_run
from coach_pipeline.pipeline.project import Project
from coach_pipeline.pipeline.promotion import promote
from coach_pipeline.registry.gate import CurrentModel, GateRules, Scores, find_faults
from tests.support.helpers import coach, edit_labels, read_json, train

NAME = "scratches"


def scores(ap, mask_ap=None, **classes):
    overall = {"ap": ap} | ({"mask_ap": mask_ap} if mask_ap else {})
    return Scores(overall=overall, per_class=classes or {"a": ap, "b": ap})


@pytest.mark.parametrize(
    ("candidate", "now", "fault"),
    [
        (scores(0.5), scores(0.5), None),
        (scores(0.6, a=0.45, b=0.7, new=0.6), scores(0.5), None),
        (scores(0.6, a=None, b=0.6), scores(0.5, a=None, b=0.5), None),
        (scores(0.4999), scores(0.5), "Its ap, 0.4999, is below version 1's 0.5000."),
        (scores(0.6, a=0.44, b=0.76), scores(0.5), "on a, 0.440, is more than 0.05 below"),
        (scores(0.6, b=0.6), scores(0.5, b=0.5), "no longer finds a"),
        (scores(0.6, 0.3), scores(0.5, 0.4), "Its mask_ap, 0.300, is below"),
        (scores(0.2), scores(0.15), "under 50% of the 0.500"),
        (scores(None), scores(0.5), "not measurable"),
        (scores(0.6), None, "cannot be compared"),
    ],
)
def test_the_gate_gives_each_reason(candidate, now, fault):
    rival = CurrentModel(version=1, when_promoted=scores(0.5), now=now)
    faults = list(find_faults(candidate, scores(0.1), rival, GateRules()))
    assert [fault in found for found in faults] == ([True] if fault else [])


def test_a_first_model_must_beat_the_untuned_one():
    assert not list(find_faults(scores(0.11), scores(0.1), None, GateRules()))
    (fault,) = find_faults(scores(0.1), scores(0.1), None, GateRules())
    assert "does not beat the untuned model" in fault


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory, owlvit_run, scratches):
    """The same home, after its training labels were dealt out to the wrong images."""
    home = shutil.copytree(owlvit_run.home, tmp_path_factory.mktemp("gate") / "home", symlinks=True)
    shutil.rmtree(home / "cache/scores")
    (folder := home / "datasets" / NAME).unlink()
    shutil.copytree(scratches, folder)
    with edit_labels(folder) as coco:
        for key in ("image_id", "category_id"):
            values = [annotation[key] for annotation in coco["annotations"]]
            random.Random(key).shuffle(values)
            for annotation, value in zip(coco["annotations"], values, strict=True):
                annotation[key] = value
    (home / "coach.yaml").write_text("runner: local\n")
    params = read_json(owlvit_run.folder / "job.json")["params"]
    return train(
        folder,
        home,
        **{
            k: params[k]
            for k in (
                "checkpoint",
                "image_size",
                "lora_layers",
                "int8_features",
                "num_epochs",
                "learning_rate",
            )
        },
    )


@pytest.fixture
def registry(shuffled, home):
    shutil.copytree(shuffled.home, home, symlinks=True)
    return Home().registry(NAME)


def listed(*command):
    done = coach(*command, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def test_shuffled_labels_are_refused_and_current_is_untouched(shuffled, owlvit_run):
    assert (owlvit_run.result["promoted"], shuffled.result["promoted"]) == (True, False)
    assert "is below version 1" in shuffled.result["gate"]
    current = shuffled.home / "models" / NAME / "current"
    for name in ("model.json", "model.onnx", "model.onnx_data"):
        assert (current / name).read_bytes() == (owlvit_run.folder / name).read_bytes()
    rival = read_json(shuffled.folder / "gate.json")["current"]
    assert rival["now"]["overall"]["ap"] == owlvit_run.result["metrics"]["ap"]
    assert "Exporting the untuned model" not in shuffled.progress
    with dg.DagsterInstance.from_config(str(shuffled.home / "dagster")) as instance:
        assert instance.get_runs(limit=1)[0].is_success
        (seen,) = instance.fetch_observations(dg.AssetKey("promoted_model"), 9).records
    assert "Version 1 stays current" in seen.asset_observation.metadata["decision"].value


def test_promotion_by_hand_needs_force_and_a_rollback_sticks(registry, shuffled, webhook):
    refused = coach("models", "promote", NAME)
    assert (refused.exit_code, registry.current_number()) == (1, 1)
    assert listed("models", "promote", NAME, shuffled.folder.name, "--force")["version"] == 2
    assert listed("models", "rollback", NAME)["version"] == 1
    assert "no earlier version" in coach("models", "rollback", NAME).stderr
    assert "version 2, which was rolled back" in coach("models", "promote", NAME).stdout
    assert [call["event"] for call in webhook] == ["refused", "promoted", "promoted", "refused"]
    versions = listed("models", "list")["models"]
    assert [(v["current"], v["forced"], v["rolled_back"]) for v in versions] == [
        (True, False, False),
        (False, True, True),
    ]
    (registry.path(2) / "model.onnx").unlink()
    assert "missing or damaged" in coach("models", "promote", NAME, "2").stderr
    assert registry.current_number() == 1


def test_a_new_goal_makes_a_new_version_without_training(registry, owlvit_run):
    project = Project(Home(), NAME, {"goal": "precision >= 0.01", "compare": False})
    run = project.find_run(owlvit_run.folder.name)
    drain(report_on_run(project, run))
    assert drain(promote(project, run)).verdict.version == 2
    old, new = (read_json(registry.path(number) / "model.json") for number in (1, 2))
    assert (old["hashes"] == new["hashes"], old["thresholds"] == new["thresholds"]) == (True, False)


def test_a_reader_never_sees_a_mixed_model_through_100_switches(registry):
    listed("models", "promote", NAME, "--force")
    done, seen = threading.Event(), []

    def read():
        while not done.is_set():
            seen.append(OwlVit.load(registry.current)._engine._folder)  # Checks every hash.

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


def test_runs_are_listed_shown_and_compared(registry, shuffled, owlvit_run):
    ids = [owlvit_run.folder.name, shuffled.folder.name]
    runs = listed("runs", "list")["runs"]
    assert [(r["run"], r["status"]) for r in runs] == [(ids[0], "promoted"), (ids[1], "refused")]
    assert "is below version 1" in coach("runs", "show", NAME).stdout
    compared = listed("runs", "compare", *ids)
    assert compared["scores"]["ap"] == [r.result["metrics"]["ap"] for r in (owlvit_run, shuffled)]
    assert set(compared["differences"]) == {"status", "dataset_fingerprint"}
    assert "The data differs" in coach("runs", "compare", *ids).stdout


def test_clean_spares_what_is_promoted_running_or_named(registry, home, shuffled):
    runs = home / "runs" / NAME
    old, named = (shutil.copytree(shuffled.folder, runs / f"2020010{n}") for n in (1, 2))
    (home / "coach.yaml").write_text(f"params: {{checkpoint: runs/{NAME}/{named.name}}}")
    with Run(old).locked():
        assert not listed("clean", "--cache")["removed"]
    before = set(home.glob("[mr]*/*/*"))
    assert listed("clean", "--dry-run")["removed"] == [str(old)]
    assert listed("clean", "--keep=0", "--cache")["bytes"] > 10**6
    assert before - set(home.glob("[mr]*/*/*")) == {old}
    assert not list((home / "cache").iterdir())
    assert OwlVit.load(registry.current)


def test_a_retrain_starts_from_the_current_model_but_only_once(registry, owlvit_run, shuffled):
    params = read_json(shuffled.folder / "job.json")["params"]
    params |= {"learning_rate": 1e-9, "num_epochs": 1}
    project, events = Project(Home(), NAME, {"start_from": "current", "params": params}), []
    run = drain(project.train(None, lambda run: None), events.append)
    (epoch,) = (event for event in events if isinstance(event, Epoch))
    # Not exactly: batch norm's statistics move at any rate. From the base, it would be about 0.
    assert epoch.metrics["ap"] == pytest.approx(owlvit_run.result["metrics"]["ap"], abs=0.05)
    assert (run.folder / "initial.pt").read_bytes() == (registry.current / "model.pt").read_bytes()
    listed("models", "promote", NAME, shuffled.folder.name, "--force")
    assert drain(project.train(None, lambda run: None)) == run


def test_a_webhook_that_fails_is_a_warning_without_its_secret(webhook, monkeypatch):
    assert notify(Home(), "failed", "<!channel> failed") is None
    assert webhook[0]["text"] == "&lt;!channel&gt; failed"
    monkeypatch.setenv("COACH_WEBHOOK", f"{os.environ['COACH_WEBHOOK']}/broken")
    warning = notify(Home(), "failed", "x")
    assert ("500" in warning, "secret" in warning) == (True, False)
