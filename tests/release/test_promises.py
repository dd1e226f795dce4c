"""What the manual names can be imported, and what was stored still opens."""

import builtins
import json
import pkgutil
import re

import pytest

import coach_pipeline
import coach_runtime
from coach_pipeline import OwlVit, Trm
from coach_pipeline.contract.events import Epoch, Log
from coach_pipeline.contract.labels import LabelledImages
from coach_pipeline.contract.recipes.trm import PairSplits, TrmReference
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.stages.predictions import Speed
from coach_pipeline.stages.project import Project
from coach_pipeline.tasks.detection.unrelated_prompts import UnrelatedScores
from coach_pipeline.triggers.attempts import last_attempt
from coach_runtime.models.manifest import FORMAT_VERSION
from coach_trainer.loop.weights import read_saved
from tests.stored import SAMPLES, unpack
from tests.support import manual
from tests.support.helpers import ROOT, coach, read_json


def test_every_import_in_the_manual_works():
    text = "\n".join(page.read_text() for page in manual.PAGES)
    imports = re.findall(r"from (coach_(?:pipeline|runtime)[\w.]*) import ([\w, ]+)", text)
    assert len(imports) > 5
    for module, names in imports:
        for name in names.split(","):
            pkgutil.resolve_name(f"{module}:{name.strip()}")


def test_every_class_that_the_librarys_page_names_is_exported():
    named = set(re.findall(r"`([A-Z][a-z]\w*)", (ROOT / "docs/library.md").read_text()))
    assert len(named) > 20
    assert named - set(dir(builtins)) <= set(coach_pipeline.__all__)


def test_every_exported_name_loads_and_the_pipeline_has_the_runtimes():
    for name in coach_pipeline.__all__:
        getattr(coach_pipeline, name)
    assert {"load_model", "Part", "Prediction", "Verdict", "decide"} <= set(coach_runtime.__all__)
    for name in coach_runtime.__all__:
        assert getattr(coach_pipeline, name) is getattr(coach_runtime, name)


def test_there_is_a_sample_of_each_version_of_the_manifest():
    newest = FORMAT_VERSION
    assert {f"manifest-{n}.tar.xz" for n in range(1, newest + 1)} <= {p.name for p in SAMPLES}


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def stored(request, home):
    return unpack(request.param, home)


@pytest.fixture
def newest(home):
    return unpack(SAMPLES[-1], home)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_every_file_of_a_stored_home_opens(stored):
    runs = json.loads(coach("runs", "list", "--json").stdout)["runs"]
    assert [one["status"] for one in runs] == ["promoted"] * 2
    versions = json.loads(coach("models", "list", "--json").stdout)["models"]
    assert [(v["dataset"], v["current"]) for v in versions] == [("parts", True), ("puzzles", True)]
    for name in stored.dataset_names():
        (run,) = stored.all_runs(name)
        assert run.is_trained
        assert stored.registry(name).switches().switches[0].version == 1
        assert last_attempt(stored, name).inputs
        assert Speed.read(run.folder / "speed.json").values
        assert sum(isinstance(e, Epoch) for e in run.events()) == run.record().results["epochs"]
        assert not [e for e in run.events() if isinstance(e, Log) and e.text.startswith("{")]
        weights, checkpoint = (read_saved(run.folder / n) for n in ("model.pt", "checkpoint.pt"))
        assert weights["weights"].keys() == checkpoint["weights"].keys()
        task = find_recipe(run.job().recipe).task
        valid = task.read_splits(run.folder / "dataset.json")["valid"]
        scores = task.score(valid, read_json(run.folder / "predictions.json")).values
        first = next(iter(scores))
        assert scores[first] == pytest.approx(read_json(run.folder / "metrics.json")[first])
    detector, recursive = (stored.all_runs(name)[0].folder for name in ("parts", "puzzles"))
    assert UnrelatedScores.read(detector / "unrelated.json").prompts
    assert PairSplits.read(recursive / "dataset.json")
    assert TrmReference.read(recursive / "reference.json")


def test_a_stored_model_gives_the_answers_that_it_gave(stored):
    (run,) = stored.all_runs("parts")
    sample = LabelledImages.read(run.folder / "dataset.json").splits["valid"].samples[0]
    model = OwlVit.load(stored.registry("parts").current, device="cpu")
    (found,) = model.infer_batch(
        [stored.datasets / "parts/valid" / sample.file_name], min_confidence=0
    )
    then = [
        r["score"] for r in read_json(run.folder / "predictions.json") if r["image_id"] == sample.id
    ]
    assert found.scores.tolist() == pytest.approx(
        then, abs=1e-4 if model.precision == "fp32" else 0.02
    )
    assert len(Trm.load(stored.registry("puzzles").current).infer([1] * 16)) <= 16


def test_a_stored_run_can_be_resumed_with_the_work_that_it_began(stored):
    (run,) = stored.all_runs("parts")
    overrides = {
        "resume": True,
        "runner": "local",
        "params": {"checkpoint": str(stored.folder / "base")},
    }
    before = run.job().params
    assert Project(stored, "parts", overrides).train() == run
    assert run.job().params == before


def test_a_newer_home_is_refused_by_name_and_left_untouched(newest, dataset):
    (settings := newest.folder / "coach.yaml").write_text("version: 2\nunheard_of: true")
    before = snapshot(newest.folder)
    commands = [["init"], ["train", dataset], ["sweep", dataset], ["demo"], ["ui"], ["fleet"]]
    commands += [["clean", "--keep=0"], ["models", "rollback", "parts"], ["prelabel", "parts"]]
    for command in commands:
        refused = coach(*command)
        assert (refused.exit_code, f"{settings} has the newer version 2" in refused.stderr) == (
            1,
            True,
        )
    assert snapshot(newest.folder) == before


def test_a_newer_model_is_refused_by_name_and_left_untouched(newest, tmp_path):
    path = newest.registry("parts").path(1) / "model.json"
    content = json.dumps(read_json(path) | {"format_version": 99})
    path.unlink()
    path.write_text(content)
    before = snapshot(newest.folder)
    for command in (
        ["predict", path.parent, newest.datasets / "parts/valid"],
        ["models", "export", "parts", "--out", tmp_path / "out"],
        ["models", "promote", "parts", "1"],
    ):
        assert f"{path} has format version 99" in coach(*command).stderr
    assert (snapshot(newest.folder), (tmp_path / "out").exists()) == (before, False)


def test_an_export_is_whole_or_refused_and_overwrites_nothing(newest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert coach("models", "export", "parts").stdout.strip() == str(tmp_path / "parts-v1")
    assert OwlVit.load("parts-v1").classes == ["scratch", "pit"]
    assert (
        "predict.py"
        not in json.loads(coach("models", "export", "puzzles", "--json").stdout)["files"]
    )
    weights = newest.registry("parts").path(1) / "model.onnx_data"
    weights.unlink()
    for arguments, cause in (
        (["parts"], "parts-v1 is in the way"),
        (["prats"], "Nothing has been promoted"),
        (["parts", "--version=7"], "has no version 7"),
        (["parts", f"--out={weights.parent}/x"], "inside the registry"),
        (["parts", "--out=other"], f"{weights} is missing"),
    ):
        refused = coach("models", "export", *arguments)
        assert (refused.exit_code, cause in refused.stderr) == (1, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "parts-v1", "puzzles-v1"]
