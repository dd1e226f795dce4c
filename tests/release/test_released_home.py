"""A home that the last release made: it lists, predicts the same, resumes and rolls back."""

import pytest

from coach_pipeline import Finished, load_model
from coach_pipeline.contract.labels import LabelledImages
from tests.stored import RELEASE, unpack
from tests.support.helpers import answer, coach, hashes_below, read_json


@pytest.fixture
def stored(home):
    return unpack(RELEASE, home)


def test_it_lists_and_rolls_back(stored):
    statuses = [one["status"] for one in answer("runs", "list")["runs"]]
    assert statuses == ["promoted", "promoted", "promoted", "stopped"]
    assert answer("models", "rollback", "puzzles")["version"] == 1
    marks = [
        (v["current"], v["rolled_back"]) for v in answer("models", "list", "puzzles")["models"]
    ]
    assert marks == [(True, False), (False, True)]


def test_its_version_predicts_the_same_boxes(stored, caplog):
    folder = stored.all_runs("parts")[0].folder
    then, model = (
        read_json(folder / "predictions.json"),
        load_model(stored.registry("parts").current),
    )
    samples = LabelledImages.read(folder / "dataset.json").splits["valid"].samples
    paths = [stored.datasets / "parts/valid" / sample.file_name for sample in samples]
    found = zip(samples, model.infer_batch(paths, min_confidence=0), strict=True)
    now = [result for sample, one in found for result in one.to_coco(sample.id)]
    assert [r["category_id"] for r in now] == [r["category_id"] for r in then]
    for ours, theirs in zip(now, then, strict=True):
        assert [ours["score"], *ours["bbox"]] == pytest.approx(
            [theirs["score"], *theirs["bbox"]], abs=0.02
        )
    assert not caplog.text


def test_its_finished_run_is_not_trained_again_and_stays_current(stored):
    first = stored.all_runs("parts")[0]
    before = hashes_below(stored.folder / "models"), first.record()
    result = answer("train", stored.datasets / "parts", "--set=runner=local")
    assert (result["run_dir"], result["gate"]) == (str(first.folder), "It is version 1.")
    assert (hashes_below(stored.folder / "models"), first.record()) == before


def test_its_stopped_run_goes_on_from_its_checkpoint(stored):
    stopped, settings = stored.all_runs("parts")[1], ["num_epochs=100", "early_stop_patience=0"]
    settings += ["runner=local", "promote=false", "compare=false"]
    done = coach("train", stored.datasets / "parts", *(f"--set={one}" for one in settings))
    assert ("Going on from step 13" in done.stderr, "another image" in done.stderr) == (True, False)
    assert [e.task for e in stopped.events() if isinstance(e, Finished)] == ["train", "export"]
    assert (stopped.record().results["epochs"], load_model(stopped.folder).classes[0]) == (
        100,
        "scratch",
    )
