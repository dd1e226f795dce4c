"""`coach train`, and what it leaves behind."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import dagster as dg
import onnx
import pytest
import supervision
from PIL import Image, ImageChops

from coach_pipeline import (
    Compact,
    CompactParams,
    Epoch,
    ImageDataset,
    ModelError,
    OwlVit,
    OwlVitParams,
    RunContext,
    SettingsError,
    Step,
    Trainer,
    load_model,
)
from coach_pipeline.contract.events import ignore
from coach_pipeline.definitions import defs
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.training import make_plan
from coach_pipeline.stages.untuned import export_untuned
from coach_pipeline.training.run_folder import Run
from coach_pipeline.triggers.attempts import last_attempt, list_dataset
from coach_pipeline.triggers.watch import unseen
from coach_runtime.images.decoding import Preprocessing
from tests.support import layouts
from tests.support.helpers import (
    ANNOTATIONS,
    activate,
    answer,
    coach,
    pycocotools_ap,
    read_json,
    train_in_process,
    write_settings,
)


def test_the_default_model_learns_the_defects_and_goes_live(compact_run):
    result = compact_run.result
    assert (result["model"], result["runner"], result["promoted"]) == ("compact", "local", True)
    assert min(result["metrics"]["ap50"], result["metrics"]["mask_ap50"]) > 0.8
    assert (result["escapes"], result["false_rejects"]) == (0, 0)
    assert "epoch 3/3" in compact_run.progress


def test_the_run_folder_has_the_promised_files(detector_run):
    promised = "job.json events.jsonl checkpoint.pt model.pt model.onnx model.onnx_data"
    promised += " model.json predictions.json metrics.json report.html"
    assert set(promised.split()) <= {path.name for path in detector_run.folder.iterdir()}
    assert not list(detector_run.folder.glob(".*.partial"))


def test_the_loss_falls_and_every_score_agrees(detector_run):
    epochs = [event for event in Run(detector_run.folder).events() if isinstance(event, Epoch)]
    assert epochs[-1].loss < 0.7 * epochs[0].loss
    metrics = read_json(detector_run.folder / "metrics.json")
    truth = read_json(detector_run.dataset / "valid" / ANNOTATIONS)
    predictions = read_json(detector_run.folder / "predictions.json")
    for one in predictions:
        if isinstance(one["image_id"], str):  # A good part. pycocotools needs ids of one type.
            one["image_id"] = 1000 + len(truth["images"])
            truth["images"].append({"id": one["image_id"]})
    expected = pycocotools_ap(truth, predictions)
    assert (metrics["ap"], metrics["ap50"]) == pytest.approx(expected, abs=1e-9)
    assert detector_run.result["metrics"]["ap"] == metrics["ap"] > 0
    assert detector_run.fp32_ap == pytest.approx(max(e.metrics["ap"] for e in epochs), abs=0.005)


def test_the_manifest_holds_the_lineage(detector_run):
    manifest = read_json(detector_run.folder / "model.json")
    assert manifest["format_version"] == 4
    assert [(c["id"], c["name"]) for c in manifest["classes"]] == [(1, "scratch"), (2, "pit")]
    lineage = manifest["lineage"]
    assert lineage["dataset_fingerprint"] == ImageDataset.validate(detector_run.dataset).fingerprint
    asked = read_json(detector_run.home / "coach.yaml")["params"]
    assert lineage["params"]["num_epochs"] == asked["num_epochs"]
    (difference,) = (value for name, value in manifest["parity"].items() if "score" in name)
    assert difference < 1e-4


def test_the_graph_is_valid_and_has_no_adapters_left(detector_run):
    onnx.checker.check_model(detector_run.folder / "model.onnx")
    assert b"lora" not in (detector_run.folder / "model.onnx").read_bytes()


def test_dagster_has_the_run_with_its_metadata(compact_run, home):
    compact_run.copy_to(home)
    with dg.DagsterInstance.from_config(str(home / "dagster")) as instance:

        def metadata(asset):
            return instance.get_latest_materialization_event(
                dg.AssetKey(asset)
            ).asset_materialization.metadata

        training, predictions = metadata("training_run"), metadata("validation_predictions")
        observations = instance.fetch_observations(dg.AssetKey("training_run"), 100).records
        ap = compact_run.result["metrics"]["ap"]
        assert metadata("evaluation")["ap"].value == float(f"{ap:.4g}")
    wanted = {
        "best_ap",
        "views_per_second",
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
    steps = sum(isinstance(event, Step) for event in Run(compact_run.folder).events())
    assert sum("live_loss" in r.asset_observation.metadata for r in observations) == steps > 0


def test_the_sensor_and_the_schedule_know_of_a_run_from_the_command_line(compact_run, home):
    home = Home(compact_run.copy_to(home).home)
    assert unseen(home, "scratches", list_dataset(home, "scratches").content()) is None
    assert last_attempt(home, "scratches").inputs


def test_the_same_work_is_not_done_twice(compact_run, home):
    run = compact_run.copy_to(home)
    events = (run.folder / "events.jsonl").read_bytes()
    again = train_in_process(run.dataset)
    assert again.folder == run.folder
    assert "already done" in again.progress
    assert (run.folder / "events.jsonl").read_bytes() == events


def test_a_finished_run_is_never_overwritten(compact_run, home, dataset):
    run = compact_run.copy_to(home)
    context = RunContext(run.folder, runner="local")
    params = CompactParams(**run.params)
    with pytest.raises(SettingsError, match=r"already holds model\.pt"):
        list(Trainer().train(Compact, ImageDataset.validate(dataset), context, params))
    assert Compact.load(run.folder).classes == ["scratch", "pit"]


def test_adapters_start_from_an_earlier_run_of_their_own_shape(owlvit_run, scratches, tmp_path):
    params = OwlVitParams(
        checkpoint=owlvit_run.folder, image_size=192, learning_rate=1e-9, int8_features=False
    )
    data, context = ImageDataset.validate(scratches), RunContext(tmp_path / "run")
    first = next(e for e in Trainer().train(OwlVit, data, context, params) if isinstance(e, Epoch))
    # The refiner's batch statistics move whatever the rate. From the base model, AP is about 0.
    assert first.metrics["ap"] == pytest.approx(owlvit_run.fp32_ap, rel=0.2)
    other = OwlVitParams(checkpoint=owlvit_run.folder, lora_rank=4)
    with pytest.raises(SettingsError, match="set its own lora_rank=8"):
        make_plan(OwlVit, data, context, other, ignore)


def test_a_failed_parity_check_blocks_all_after_it_and_leaves_no_model(
    compact_run, home, monkeypatch
):
    run = compact_run.copy_to(home).folder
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
        Compact.load(run)


def test_the_chosen_thresholds_are_stored_and_used(detector_run):
    rows = detector_run.result["metrics"]["per_class"]
    thresholds = {row["class"]: row["threshold"] for row in rows}
    assert read_json(detector_run.folder / "model.json")["thresholds"] == thresholds
    assert 0.3 not in thresholds.values()
    model = load_model(detector_run.home / "models/scratches/current")
    image = detector_run.images[0]
    (everything,) = model.infer_batch([image], min_confidence=0)
    floors = [thresholds[label] for label in everything.labels]
    assert 0 < len(model.infer(image)) == (everything.scores >= floors).sum() < len(everything)


def test_the_report_sets_it_beside_the_untuned_model(owlvit_run, home):
    owlvit_run.copy_to(home)
    page = Path(answer("report", "scratches")["report"]).read_text()
    assert "too small to tell it from the untuned model" in page
    assert "10 unrelated prompts" in page
    assert ImageDataset.validate(owlvit_run.dataset).fingerprint in page


def test_the_untuned_model_is_exported_once_for_all_datasets(owlvit_run, home):
    run = owlvit_run.copy_to(home)
    (kept,) = home.glob("cache/untuned/*")
    job = Run(run.folder).job().model_copy(update={"dataset_fingerprint": "of other labels"})
    folder, _ = export_untuned(replace(activate(run.folder), emit=pytest.fail), job, pytest.fail)
    assert folder == kept


def test_any_dataset_can_be_scored_and_neither_side_changes(compact_run, tmp_path):
    layouts.roboflow_yolo(layouts.Source(compact_run.dataset), other := tmp_path / "other")
    (other / "data.yaml").write_text("names: [pit, scratch, dent]\ntest: valid/images")
    shutil.rmtree(other / "train")
    manifest, page = (compact_run.folder / "model.json").read_bytes(), tmp_path / "page.html"
    done = coach(
        "evaluate", compact_run.folder, other, "--json", "--out", page, "--set=ignore=dent"
    )
    result = json.loads(done.stdout)
    assert result["split"] == "test"
    truth = read_json(compact_run.dataset / "valid" / ANNOTATIONS)
    ap, _ = pycocotools_ap(truth, compact_run.labelled_predictions())
    assert result["metrics"]["ap"] == pytest.approx(ap, abs=1e-4)
    assert "Likely label mistakes" in page.read_text()
    assert (compact_run.folder / "model.json").read_bytes() == manifest
    assert "not measurable" in coach("evaluate", compact_run.folder, other).stdout


def test_predict_writes_csv_json_lines_and_pictures(compact_run, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(compact_run.images[0], tmp_path / "in" / "=a.jpg")
    command = ["predict", compact_run.folder, tmp_path / "in"]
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
def unlabelled(compact_run, scratches, home):
    shutil.copytree(compact_run.home / "models", home / "models", symlinks=True)
    folder = shutil.copytree(scratches / "train", home / "datasets/scratches/unlabeled")
    (folder / ANNOTATIONS).unlink()
    return folder


def test_the_promoted_model_prelabels_the_least_sure_first(unlabelled, home):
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
    found = load_model(home / "models/scratches/current").infer_batch(unlabelled.iterdir())
    assert sum(map(len, read_back.annotations.values())) == sum(map(len, found)) > 0


@pytest.mark.podman
def test_prompts_alone_prelabel_with_the_base_weights(unlabelled, small_owlvit, home, monkeypatch):
    write_settings(home, model="owlvit", params={"checkpoint": str(small_owlvit), "image_size": 64})
    monkeypatch.chdir(home / "models")
    options = ["--prompt=a mark", "--prompt=a hole", "--min-confidence=0", "--json"]
    done = json.loads(coach("prelabel", "../datasets/scratches/unlabeled", *options).stdout)
    coco = read_json(Path(done["out"]))
    assert [(c["id"], c["name"]) for c in coco["categories"]] == [(1, "a mark"), (2, "a hole")]
    assert (done["images"], done["objects"]) == (8, 8 * 2 * 4)  # Every prompt, at every patch.
