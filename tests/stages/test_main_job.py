"""`coach train` with the local runner, and what it leaves behind."""

import csv
import json
import shutil
from pathlib import Path

import dagster as dg
import onnx
import pytest
import supervision
from PIL import Image, ImageChops

from coach_pipeline import (
    CocoRoboflow,
    Epoch,
    ModelError,
    OwlVit,
    OwlVitParams,
    RunContext,
    SettingsError,
    Trainer,
)
from coach_pipeline.contract.events import ignore
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.training import make_plan
from coach_pipeline.training.run_folder import Run
from coach_pipeline.triggers.attempts import last_attempt
from coach_pipeline.triggers.contents import list_dataset
from coach_pipeline.triggers.watch import unseen
from tests.support import layouts
from tests.support.helpers import ANNOTATIONS, coach, pycocotools_ap, read_json


def test_the_run_folder_has_the_promised_files(owlvit_run):
    promised = (
        "job.json events.jsonl checkpoint.pt model.pt model.onnx model.onnx_data tokenizer.json"
    )
    promised += " model.json predictions.json metrics.json report.html"
    assert set(promised.split()) <= {path.name for path in owlvit_run.folder.iterdir()}
    assert not list(owlvit_run.folder.glob(".*.partial"))
    assert owlvit_run.result["runner"] == "local"
    assert "epoch 12/12" in owlvit_run.progress


def test_the_loss_falls_and_every_score_agrees(owlvit_run, scratches):
    epochs = [event for event in Run(owlvit_run.folder).events() if isinstance(event, Epoch)]
    assert epochs[-1].loss < 0.7 * epochs[0].loss
    metrics = read_json(owlvit_run.folder / "metrics.json")
    truth = read_json(scratches / "valid" / ANNOTATIONS)
    expected = pycocotools_ap(truth, read_json(owlvit_run.folder / "predictions.json"))
    assert (metrics["ap"], metrics["ap50"]) == pytest.approx(expected, abs=1e-9)
    assert owlvit_run.result["metrics"]["ap"] == metrics["ap"] > 0
    assert owlvit_run.fp32_ap == pytest.approx(max(e.metrics["ap"] for e in epochs), abs=0.005)


def test_the_manifest_holds_the_lineage(owlvit_run, scratches):
    manifest = read_json(owlvit_run.folder / "model.json")
    assert manifest["format_version"] == 4
    assert [(c["id"], c["name"]) for c in manifest["classes"]] == [(1, "scratch"), (2, "pit")]
    assert (
        manifest["lineage"]["dataset_fingerprint"] == CocoRoboflow.validate(scratches).fingerprint
    )
    assert manifest["lineage"]["params"]["num_epochs"] == 12
    assert manifest["parity"]["score_difference"] < 1e-4


def test_the_graph_is_valid_and_has_no_adapters_left(owlvit_run):
    onnx.checker.check_model(owlvit_run.folder / "model.onnx")
    assert b"lora" not in (owlvit_run.folder / "model.onnx").read_bytes()


def test_dagster_has_the_run_with_its_metadata(owlvit_run):
    with dg.DagsterInstance.from_config(str(owlvit_run.home / "dagster")) as instance:

        def metadata(asset):
            return instance.get_latest_materialization_event(
                dg.AssetKey(asset)
            ).asset_materialization.metadata

        training, predictions = metadata("training_run"), metadata("validation_predictions")
        observations = instance.fetch_observations(dg.AssetKey("training_run"), 100).records
        ap = owlvit_run.result["metrics"]["ap"]
        assert metadata("evaluation")["ap"].value == float(f"{ap:.4g}")
    wanted = {
        "best_ap",
        "images_per_second",
        "params",
        "image_digest",
        "runner",
        "device",
        "artifacts",
    }
    assert wanted <= set(training)
    assert "data:image/svg+xml" in training["loss_curve"].value
    assert predictions["provider"].value.endswith("ExecutionProvider")
    assert 1000 < len(predictions["samples"].value) < 150_000
    assert sum("live_loss" in r.asset_observation.metadata for r in observations) == 48


def test_the_sensor_and_the_schedule_know_of_a_run_from_the_command_line(owlvit_run):
    home = Home(owlvit_run.home)
    assert unseen(home, "scratches", list_dataset(home, "scratches").content()) is None
    assert last_attempt(home, "scratches").inputs


def test_the_same_work_is_not_done_twice(owlvit_run, monkeypatch):
    monkeypatch.setenv("COACH_HOME", str(owlvit_run.home))
    events = (owlvit_run.folder / "events.jsonl").read_bytes()
    again = coach(*owlvit_run.arguments)
    assert json.loads(again.stdout)["run_dir"] == str(owlvit_run.folder)
    assert "already done" in again.stderr
    assert (owlvit_run.folder / "events.jsonl").read_bytes() == events


def test_a_finished_run_is_never_overwritten(owlvit_run, dataset, small_owlvit):
    context, params = (
        RunContext(owlvit_run.folder, runner="local"),
        OwlVitParams(checkpoint=small_owlvit),
    )
    with pytest.raises(SettingsError, match=r"already holds model\.pt"):
        list(Trainer().train(OwlVit, CocoRoboflow.validate(dataset), context, params))
    assert OwlVit.load(owlvit_run.folder).classes == ["scratch", "pit"]


def test_training_starts_from_an_earlier_run(owlvit_run, scratches, tmp_path):
    params = OwlVitParams(
        checkpoint=owlvit_run.folder, image_size=192, learning_rate=1e-9, int8_features=False
    )
    data, context = CocoRoboflow.validate(scratches), RunContext(tmp_path / "run", runner="local")
    first = next(e for e in Trainer().train(OwlVit, data, context, params) if isinstance(e, Epoch))
    # The refiner's batch statistics move whatever the rate. From the base model, AP is about 0.
    assert first.metrics["ap"] == pytest.approx(owlvit_run.fp32_ap, rel=0.2)
    other = OwlVitParams(checkpoint=owlvit_run.folder, lora_rank=4)
    with pytest.raises(SettingsError, match="set its own lora_rank=8"):
        make_plan(OwlVit, data, context, other, ignore)


def test_a_failed_parity_check_blocks_all_after_it_and_leaves_no_model(
    owlvit_run, home, monkeypatch
):
    from coach_pipeline.definitions import defs
    from coach_runtime.images.decoding import Preprocessing

    shutil.copytree(owlvit_run.home, home, symlinks=True)
    (home / "coach.yaml").write_text("model: owlvit\nrunner: local")
    run = home / owlvit_run.folder.relative_to(owlvit_run.home)
    (run / "model.json").unlink()
    shutil.rmtree(home / "cache/predictions")
    apply = Preprocessing.apply  # The host now sees other pixels than the trainer does.
    monkeypatch.setattr(Preprocessing, "apply", lambda self, image: apply(self, image) // 2)
    with dg.DagsterInstance.ephemeral() as instance:
        result = dg.materialize(
            defs.assets,
            selection="onnx_model*",
            partition_key="scratches",
            resources=defs.resources,
            instance=instance,
            raise_on_error=False,
        )
    assert [check.passed for check in result.get_asset_check_evaluations()] == [False]
    assert not result.get_asset_materialization_events()
    assert not list(run.glob("model.onnx*"))
    assert (run / "model.pt").exists()
    with pytest.raises(ModelError, match="did not finish"):
        OwlVit.load(run)


def test_the_chosen_thresholds_are_stored_and_used(owlvit_run, scratches):
    rows = owlvit_run.result["metrics"]["per_class"]
    thresholds = {row["class"]: row["threshold"] for row in rows}
    assert read_json(owlvit_run.folder / "model.json")["thresholds"] == thresholds
    assert 0.3 not in thresholds.values()
    model = OwlVit.load(owlvit_run.home / "models/scratches/current")
    image = min(scratches.glob("valid/*.jpg"))
    (everything,) = model.infer_batch([image], min_confidence=0)
    floors = [thresholds[label] for label in everything.labels]
    assert 0 < len(model.infer(image)) == (everything.scores >= floors).sum() < len(everything)


def test_the_report_sets_it_beside_the_untuned_model(owlvit_run, monkeypatch):
    monkeypatch.setenv("COACH_HOME", str(owlvit_run.home))
    page = Path(json.loads(coach("report", "scratches", "--json").stdout)["report"]).read_text()
    assert "too small to tell it from the untuned model" in page
    assert "10 unrelated prompts" in page
    assert CocoRoboflow.validate(owlvit_run.home / "datasets/scratches").fingerprint in page


def test_any_dataset_can_be_scored_and_neither_side_changes(owlvit_run, scratches, tmp_path):
    layouts.roboflow_yolo(layouts.Source(scratches), other := tmp_path / "other")
    (other / "data.yaml").write_text("names: [pit, scratch, dent]\ntest: valid/images")
    shutil.rmtree(other / "train")
    manifest, page = (owlvit_run.folder / "model.json").read_bytes(), tmp_path / "page.html"
    done = coach("evaluate", owlvit_run.folder, other, "--json", "--out", page, "--set=ignore=dent")
    result = json.loads(done.stdout)
    assert result["split"] == "test"
    assert result["metrics"]["ap"] == pytest.approx(owlvit_run.result["metrics"]["ap"], abs=1e-4)
    assert "Likely label mistakes" in page.read_text()
    assert (owlvit_run.folder / "model.json").read_bytes() == manifest
    assert "not measurable" in coach("evaluate", owlvit_run.folder, other).stdout


def test_predict_writes_csv_json_lines_and_pictures(owlvit_run, scratches, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(min(scratches.glob("train/*.jpg")), tmp_path / "in" / "=a.jpg")
    command = ["predict", owlvit_run.folder, tmp_path / "in"]
    coco = json.loads(coach(*command).stdout)["annotations"]
    line = json.loads(coach(*command, "--format=jsonl", "--draw", tmp_path / "drawn").stdout)
    coach(*command, "--out", tmp_path / "found.csv")
    rows = list(csv.DictReader((tmp_path / "found.csv").read_text().splitlines()))
    assert [a["bbox"] for a in coco] == [d["bbox"] for d in line["detections"]]
    assert [(r["file_name"], float(r["score"])) for r in rows] == [
        ("'=a.jpg", a["score"]) for a in coco
    ]
    drawn, plain = (Image.open(tmp_path / name / "=a.jpg") for name in ("drawn", "in"))
    assert ImageChops.difference(drawn, plain).getextrema()[0][1] > 50
    assert coach(*command, "--draw", tmp_path).exit_code == 1


@pytest.fixture
def unlabelled(owlvit_run, scratches, small_owlvit, home):
    shutil.copytree(owlvit_run.home / "models", home / "models", symlinks=True)
    params = f"{{checkpoint: {small_owlvit}, image_size: 64}}"
    (home / "coach.yaml").write_text(f"model: owlvit\nrunner: local\nparams: {params}")
    folder = shutil.copytree(scratches / "train", home / "datasets/scratches/unlabeled")
    (folder / ANNOTATIONS).unlink()
    return folder


def test_the_promoted_model_prelabels_the_least_sure_first(unlabelled, home):
    from coach_pipeline.definitions import defs

    before = sorted(unlabelled.parent.rglob("*"))
    dg.materialize(
        defs.assets,
        selection="prelabels",
        partition_key="scratches",
        resources=defs.resources,
        instance=dg.DagsterInstance.ephemeral(),
    )
    coco = read_json(path := home / "prelabels/scratches/prelabels.coco.json")
    doubts = [image["uncertainty"] for image in coco["images"]]
    assert doubts == sorted(doubts, reverse=True)
    assert (len(doubts), doubts[0] > doubts[-1]) == (8, True)
    assert coco["info"]["description"].startswith("Model-labelled")
    assert sorted(unlabelled.parent.rglob("*")) == before
    assert coach("prelabel", "scratches", "--out", unlabelled / "x.json").exit_code == 1
    read_back = supervision.DetectionDataset.from_coco(str(unlabelled), str(path))
    found = OwlVit.load(home / "models/scratches/current").infer_batch(unlabelled.iterdir())
    assert sum(map(len, read_back.annotations.values())) == sum(map(len, found)) > 0


def test_prompts_alone_prelabel_with_the_base_weights(unlabelled, home, monkeypatch):
    monkeypatch.chdir(home / "models")
    options = ["--prompt=a mark", "--prompt=a hole", "--min-confidence=0", "--json"]
    done = json.loads(coach("prelabel", "../datasets/scratches/unlabeled", *options).stdout)
    coco = read_json(Path(done["out"]))
    assert [(c["id"], c["name"]) for c in coco["categories"]] == [(1, "a mark"), (2, "a hole")]
    assert (done["images"], done["objects"]) == (8, 8 * 2 * 4)  # Every prompt, at every patch.
