"""Homes that commit a04d4c9 wrote open whole, judge as they did, and resume.

The numbers here are that commit's own answers. The log, marks, label sets, batch and drift alarm of
`LINE` are tested beside the code that reads them.
"""

import json
from pathlib import Path

import pytest
from pycocotools import mask as rle

from coach_pipeline import load_model
from tests.stored import COMPACT, LINE, unpack
from tests.support.helpers import coach, read_json


def answer(*command):
    done = coach(*command, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def verdicts_of(model, images):
    return json_lines(coach("predict", model, images, "--format=verdicts").stdout)


def events_of(run, kind):
    events = json_lines((run / "events.jsonl").read_text())
    return [event for event in events if event["type"] == kind]


@pytest.fixture
def compact(home):
    unpack(COMPACT, home)
    return home


@pytest.mark.parametrize(
    ("sample", "name", "model", "metric", "score", "part"),
    [
        (LINE, "plates", "anomaly", "synthetic_auroc", 0.9375, "test/spot/00.jpg"),
        (LINE, "sorted", "classifier", "auroc", 1.0, "valid/spot/00.jpg"),
        (COMPACT, "spots", "compact", "ap", 0.838614, "valid/valid-01.jpg"),
    ],
    ids=["anomaly", "classifier", "compact"],
)
def test_a_version_is_listed_with_its_run_and_exports(
    home, tmp_path, sample, name, model, metric, score, part
):
    unpack(sample, home)
    (version,) = answer("models", "list", name)["models"]
    assert (version["current"], version["damaged"]) == (True, False)
    run = answer("runs", "show", name)
    assert (run["run"], run["model"], run["status"]) == (version["run"], model, "promoted")
    assert version["metrics"][metric] == run["metrics"][metric] == pytest.approx(score)

    answer("models", "export", name, "--out", tmp_path / "exported")
    image = home / "datasets" / name / part
    exported = load_model(tmp_path / "exported").inspect(image)
    stored = load_model(version["model_dir"]).inspect(image)
    assert (exported.verdict, exported.score) == ("nok", stored.score)


@pytest.mark.parametrize(
    ("name", "most_unlike", "novelty"), [("plates", "43.jpg", 9.963), ("sorted", "00.jpg", 9.906)]
)
def test_a_drift_profile_finds_the_same_changes(home, name, most_unlike, novelty):
    unpack(LINE, home)
    drift = answer("drift", name, home / "line/dim")
    assert set(drift["changes"]) >= {"unlike anything seen", "darker", "more rejects"}
    novelties = {Path(one["file"]).name: one["novelty"] for one in drift["most_unlike"]}
    assert novelties[most_unlike] == pytest.approx(novelty, abs=0.01)


def test_compacts_drift_profile_gives_the_same_novelties(compact):
    drift = answer("drift", "spots", compact / "line/new")
    novelties = {Path(one["file"]).stem: one["novelty"] for one in drift["most_unlike"]}
    then = {"new-01": 0.603, "new-02": 7.613, "new-03": 0.544, "new-04": 0.42}
    assert novelties == pytest.approx(then, abs=0.01)


def test_compact_gives_the_same_verdicts_boxes_and_masks(compact):
    now = verdicts_of("spots", compact / "datasets/spots/valid")
    then = json_lines((compact / "verdicts.jsonl").read_text())
    assert [part["verdict"] for part in now] == ["nok"] * 6 + ["ok"] * 6
    for ours, theirs in zip(now, then, strict=True):
        for key in ("verdict", "label", "model_version", "model_sha256"):
            assert ours[key] == theirs[key]
        assert ours["score"] == pytest.approx(theirs["score"], abs=1e-3)
        for found, stored in zip(ours["detections"], theirs["detections"], strict=True):
            assert found["score"] == pytest.approx(stored["score"], abs=1e-3)
            assert found["box"] == pytest.approx(stored["box"], abs=1)
            assert rle.iou([found["segmentation"]], [stored["segmentation"]], [False]) > 0.98


def test_compacts_log_traces_each_part_to_its_image_and_model(compact):
    then = {"new-01": ("nok", 0.82495), "new-02": ("nok", 0.755209), "new-04": ("ok", 0)}
    for part_id, verdict_and_score in then.items():
        (part,) = answer("trace", part_id)["inspections"]
        assert (part["verdict"], part["score"]) == verdict_and_score
        assert (part["model"]["recipe"], part["model"]["version"]) == ("compact", 1)
        sent = compact / f"line/new/{part_id}.jpg"
        assert Path(part["image"]).read_bytes() == sent.read_bytes()


def test_a_label_set_and_a_review_batch_of_outlines_reach_the_dataset(compact):
    def training_split():
        dataset = answer("check", compact / "datasets/spots")
        assert (dataset["has_masks"], dataset["problems"]) == (True, [])
        return dataset["splits"]["train"]

    (labels,) = answer("labels", "list")["labels"]
    assert (labels["images"], labels["objects"], labels["state"]) == (2, 2, "in use")
    assert training_split() == {"images": 18 + 2, "objects": 12 + 2}

    added = coach("labels", "add", "spots", compact / "review/spots/1")
    assert "still marked as model-labelled" in added.stderr
    assert training_split() == {"images": 18 + 4, "objects": 12 + 4}
    next_batch = answer("review", "spots")
    assert (Path(next_batch["folder"]).name, next_batch["chosen_from"]) == ("2", 2)


def test_a_new_run_starts_from_compacts_stored_weights(compact):
    (earlier,) = compact.glob("runs/spots/*/")
    job = read_json(earlier / "job.json")
    job["base"]["folder"] = str(compact / "base")
    (earlier / "job.json").write_text(json.dumps(job))
    settings = f"checkpoint={earlier} runner=local num_epochs=1 epoch_size=8 learning_rate=1e-6"
    options = [f"--set={setting}" for setting in settings.split()]
    result = json.loads(coach("train", compact / "datasets/spots", *options, "--json").stdout)
    assert read_json(Path(result["run_dir"], "job.json"))["params"]["network"] == "large"
    assert result["metrics"]["ap"] > 0.5  # After one step, which from the base learns nothing.


def test_a_stopped_compact_run_resumes_and_scores_as_the_unbroken_one_did(compact):
    (stopped,) = compact.glob("runs/stopped/*/")
    (unbroken,) = compact.glob("runs/spots/*/")
    assert answer("runs", "show", stopped)["status"] == "stopped"
    step = events_of(stopped, "checkpoint")[-1]["step"]

    base = (
        f"--set=checkpoint={compact / 'base'}"  # The job names the place where the home was made.
    )
    dataset = compact / "datasets/stopped"
    done = coach("train", dataset, "--resume", "--set=runner=local", base, "--json")
    assert done.exit_code == 0, done.output
    assert f"Going on from step {step}." in done.stderr
    result = json.loads(done.stdout)
    assert (result["run_dir"], result["promoted"]) == (str(stopped), True)

    now = [epoch["loss"] for epoch in events_of(stopped, "epoch")]
    then = [epoch["loss"] for epoch in events_of(unbroken, "epoch")]
    assert now[:-1] == pytest.approx(then[:-1], rel=1e-3)  # The last is by today's revision.
    assert events_of(stopped, "epoch")[-1]["step"] == events_of(unbroken, "epoch")[-1]["step"]
    scores = read_json(unbroken / "metrics.json")
    assert result["metrics"]["ap"] == pytest.approx(scores["ap"], abs=0.03)
    *_, best = (epoch for epoch in events_of(stopped, "epoch") if epoch["best"])
    assert result["metrics"]["mask_ap"] == pytest.approx(best["metrics"]["mask_ap"], abs=0.03)
