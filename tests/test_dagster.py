import shutil
from pathlib import Path

import dagster as dg
import pytest
from dagster._core.definitions.partitions.context import partition_loading_context

from coach_pipeline import CocoRoboflow
from coach_pipeline.definitions import defs
from coach_pipeline.defs.sensors import dataset_folders
from coach_pipeline.machine import find_gpus
from tests.support import BIN, SHARED_DATA, link_slice, read_json, run

KEYS = {"dataset", "training_run", "onnx_model", "validation_predictions", "evaluation"}


@pytest.fixture
def parts(home, dataset):
    (home / "datasets").mkdir(parents=True)
    return dataset.rename(home / "datasets" / "parts")


def failure_with(**settings):
    result = dg.materialize(
        defs.assets,
        partition_key="parts",
        instance=dg.DagsterInstance.ephemeral(),
        resources=defs.resources,
        run_config={"resources": {"settings": {"config": {"runner": "local", **settings}}}},
        raise_on_error=False,
    )
    (failure,) = result.get_step_failure_events()
    return failure.step_key, failure.step_failure_data.user_failure_data.description


def test_the_asset_keys_are_the_promised_ones():
    assert {key.to_user_string() for key in defs.resolve_all_asset_keys()} == KEYS


def test_bad_data_fails_the_dataset_asset(parts):
    shutil.rmtree(parts / "valid")
    asset, message = failure_with()
    assert asset == "dataset"
    assert "The valid split is missing" in message


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"params": {"num_epoch": 1}}, "Did you mean 'num_epochs'?"),
        (
            {"params": {"checkpoint": "/no/such/weights"}},
            "The weights /no/such/weights are missing",
        ),
        ({"model": "sam3", "params": {"checkpoint": "sam3.pt"}}, "model.safetensors"),
        pytest.param(
            {"device": "cuda"},
            "no NVIDIA GPU",
            marks=pytest.mark.skipif(bool(find_gpus()), reason="this machine has a GPU"),
        ),
    ],
)
def test_bad_settings_fail_the_training_asset(parts, settings, cause):
    asset, message = failure_with(**settings)
    assert asset == "training_run"
    assert cause in message


def test_a_full_disk_fails_with_its_fix(parts, small_owlvit, monkeypatch):
    monkeypatch.setattr(CocoRoboflow, "write", lambda *_: Path("/dev/full").write_text("x"))
    assert "is full. Free some space" in failure_with(params={"checkpoint": str(small_owlvit)})[1]


def test_a_nan_loss_fails_training_and_leaves_no_model(parts, home, small_owlvit):
    asset, message = failure_with(params={"checkpoint": str(small_owlvit), "learning_rate": 1e30})
    assert asset == "training_run"
    assert "NaN or infinite" in message
    assert "Lower learning_rate" in message
    assert not list(home.glob("runs/*/*/model.[oj]*"))


def test_the_sensor_adds_a_partition_for_each_new_folder(parts):
    (parts.parent / ".copying").mkdir()
    with (
        dg.DagsterInstance.ephemeral() as instance,
        partition_loading_context(dynamic_partitions_store=instance),
    ):
        (request,) = dataset_folders.evaluate_tick(
            dg.build_sensor_context(instance)
        ).dynamic_partitions_requests
        assert request.partition_keys == ["parts"]
        instance.add_dynamic_partitions("datasets", ["parts"])
        assert dataset_folders.evaluate_tick(dg.build_sensor_context(instance)).skip_message


@pytest.mark.podman
@pytest.mark.weights
@pytest.mark.shared_data
def test_dagsters_own_command_tunes_real_weights_on_a_folder_never_seen(home):
    """A slice of BCCD, by links, under a name that would break a careless mount."""
    name = "blood 'cells': é"
    folder = home / "datasets" / name
    link_slice(SHARED_DATA / "bccd", folder, train=32, valid=8)
    (folder / "coach.yaml").write_text("model: owlvit\nparams: {num_epochs: 5, views: 1}")
    command = ["asset", "materialize", "-m", "coach_pipeline.definitions", "--select", "*"]
    done = run(BIN / "dagster", *command, "--partition", name)
    assert done.returncode == 0, done.stderr
    (run_dir,) = (home / "runs" / name).glob("*/")
    assert read_json(run_dir / "job.json")["runner"] == "podman"
    assert read_json(run_dir / "metrics.json")["ap50"] > 0.3  # Untuned, it is about 0.05.
