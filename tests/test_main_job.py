"""`coach train` with the local runner, and what it leaves behind."""

import json
import shutil

import dagster as dg
import onnx
import pytest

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
from coach_pipeline.contract.events import drain
from coach_pipeline.training.plan import make_plan
from coach_pipeline.training.run import Run
from tests.support import ANNOTATIONS, coach, pycocotools_ap, read_json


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
    assert metrics["ap"] == pytest.approx(max(e.metrics["ap"] for e in epochs), abs=0.005)


def test_the_manifest_holds_the_lineage(owlvit_run, scratches):
    manifest = read_json(owlvit_run.folder / "model.json")
    assert manifest["format_version"] == 1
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
        assert metadata("evaluation")["ap"].value == owlvit_run.result["metrics"]["ap"]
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
    params = OwlVitParams(checkpoint=owlvit_run.folder, image_size=192, learning_rate=1e-9)
    data, context = CocoRoboflow.validate(scratches), RunContext(tmp_path / "run", runner="local")
    first = next(e for e in Trainer().train(OwlVit, data, context, params) if isinstance(e, Epoch))
    assert first.metrics["ap"] == pytest.approx(owlvit_run.result["metrics"]["ap"], abs=0.005)
    with pytest.raises(SettingsError, match="set its own lora_rank=8"):
        drain(
            make_plan(
                OwlVit, data, context, OwlVitParams(checkpoint=owlvit_run.folder, lora_rank=4)
            )
        )


def test_a_failed_parity_check_blocks_all_after_it_and_leaves_no_model(
    owlvit_run, home, monkeypatch
):
    from coach_pipeline.contract.images import Preprocessing
    from coach_pipeline.definitions import defs

    shutil.copytree(owlvit_run.home, home, symlinks=True)
    (home / "coach.yaml").write_text("runner: local")
    run = home / owlvit_run.folder.relative_to(owlvit_run.home)
    (run / "model.json").unlink()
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
