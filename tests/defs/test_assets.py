import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dagster as dg
import pytest
import yaml
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.scheduler.instigation import TickStatus
from dagster._core.test_utils import create_run_for_test
from PIL import Image

from coach_pipeline import CocoRoboflow
from coach_pipeline.definitions import defs
from coach_pipeline.defs import runs
from coach_pipeline.defs.instance import open_instance
from coach_pipeline.defs.jobs import assemble
from coach_pipeline.defs.partitions import PLAIN
from coach_pipeline.home.layout import Home
from coach_pipeline.home.webhook import send_waiting
from coach_runtime.models.devices import find_gpus
from tests.stored import SAMPLES, unpack
from tests.support import manual
from tests.support.helpers import BIN, TINY_TRM, coach, run, wait_until

KEYS = {"dataset", "training_run", "onnx_model", "validation_predictions", "evaluation"}
KEYS |= {"promoted_model", "prelabels", "inspection_log", "drift", "review_batch"}
KEYS |= {"shadow", "shift_reports", "status"}


@pytest.fixture
def puzzles(home, sudoku):
    return shutil.copytree(sudoku, home / "datasets" / "parts")


def materialise(selection="*", **settings):
    config = {"runner": "local", "model": "owlvit", **settings}
    return dg.materialize(
        defs.assets,
        selection=selection,
        partition_key="parts",
        instance=dg.DagsterInstance.ephemeral(),
        resources=defs.resources,
        run_config={"resources": {"settings": {"config": config}}},
        raise_on_error=False,
    )


def failure_with(**settings):
    result = materialise(**settings)
    (failure,) = result.get_step_failure_events()
    assert not result.retry_attempts_for_node(failure.step_key)
    return failure.step_key, failure.step_failure_data.user_failure_data.description


def test_the_asset_keys_are_the_promised_ones():
    assert {key.to_user_string() for key in defs.resolve_all_asset_keys()} == KEYS


def test_bad_data_fails_the_dataset_asset_and_calls_the_webhook(parts, webhook):
    shutil.rmtree(parts / "train")
    asset, message = failure_with()
    assert asset == "dataset"
    assert "The train split is missing" in message
    (call,) = webhook
    assert (call["event"], call["dataset"], message in call["message"]) == ("failed", "parts", True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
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


def test_a_misspelt_parameter_fails_before_any_image_is_read(parts):
    asset, message = failure_with(params={"num_epoch": 1})
    assert (asset, "Did you mean 'num_epochs'?" in message) == ("dataset", True)


def test_a_parameter_that_the_form_offers_for_other_recipes_is_refused_by_name(parts):
    asset, message = failure_with(model="compact", params={"lora_rank": 4})
    assert asset == "dataset"
    assert "compact has no parameter lora_rank (it is for owlvit, sam3)" in message


def test_a_full_disk_fails_with_its_fix(parts, small_owlvit, monkeypatch):
    monkeypatch.setattr(CocoRoboflow, "write", lambda *_: Path("/dev/full").write_text("x"))
    _, message = failure_with(params={"checkpoint": str(small_owlvit)}, retries=0)
    assert "is full. Free some space" in message


def test_a_nan_loss_fails_training_and_leaves_no_model(puzzles, home):
    asset, message = failure_with(model="trm", params=TINY_TRM | {"learning_rate": 1e30})
    assert asset == "training_run"
    assert "NaN or infinite" in message
    assert "Lower learning_rate" in message
    assert not list(home.glob("runs/*/*/model.[oj]*"))


def test_the_lines_assets_do_nothing_without_a_log(parts):
    for selection in ("inspection_log*", "review_batch"):
        result = materialise(selection)
        assert (result.success, result.get_asset_materialization_events()) == (True, [])


def test_config_under_ops_is_refused_at_once_with_the_right_yaml(parts):
    result = defs.resolve_job_def("train_and_promote").execute_in_process(
        {"ops": {"training_run": {"config": {"num_epochs": 10, "device": "cpu"}}}},
        partition_key="parts",
        instance=dg.DagsterInstance.ephemeral(),
        raise_on_error=False,
    )
    (failure,) = result.get_step_failure_events()
    right = yaml.safe_load(failure.step_failure_data.user_failure_data.description.split("\n\n")[1])
    config = {"device": "cpu", "params": {"num_epochs": 10}}
    assert (failure.step_key, right) == ("dataset", {"resources": {"settings": {"config": config}}})


def test_the_sensor_names_what_it_does_not_read_and_drops_a_deleted_datasets_partition(parts):
    parts.with_name("parts.tar.gz").touch()
    with dg.DagsterInstance.ephemeral() as instance:
        instance.add_dynamic_partitions("datasets", ["parts", "deleted"])
        result = defs.resolve_sensor_def("dataset_folders")(dg.build_sensor_context(instance))
    assert "parts.tar.gz is not read" in result.skip_reason.skip_message
    assert result.dynamic_partitions_requests == [
        dg.DeleteDynamicPartitionsRequest("datasets", ["deleted"])
    ]


def test_what_the_model_will_lack_is_said_before_training(parts):
    (parts / "coach.yaml").write_text("model: owlvit")
    with dg.instance_for_test() as instance:
        result = dg.materialize(
            defs.assets,
            selection="dataset",
            partition_key="parts",
            instance=instance,
            resources=defs.resources,
        )
        said = " ".join(entry.user_message for entry in instance.all_logs(result.run_id))
    checked = coach("check", parts).stdout
    for words in ("owlvit will give none", "false rejects will not be known"):
        assert (words in said, words in checked) == (True, True)


def test_the_dataset_asset_shows_its_checks_and_pictures(parts):
    result = materialise("dataset")
    checks = {
        c.check_name: (c.passed, c.severity.value) for c in result.get_asset_check_evaluations()
    }
    assert (result.success, checks["classes_can_be_learnt"]) == (True, (False, "WARN"))
    assert checks["images_open"][0]
    metadata = result.asset_materializations_for_node("dataset")[0].metadata
    assert all(1000 < len(metadata[name].value) < 150_000 for name in ("box_sizes", "samples"))
    (parts / "train/synthetic_train_001.jpg").write_text("")
    result = materialise()
    (failed,) = result.get_asset_check_evaluations()
    assert (failed.check_name, failed.severity.value) == ("images_open", "ERROR")
    assert not result.get_asset_materialization_events()


def test_a_killed_trainer_is_retried_and_resumes(puzzles, home):
    def kill_once_saved():
        (saved,) = wait_until(lambda: list(home.glob("runs/*/*/checkpoint.pt")))
        subprocess.run(["pkill", "-KILL", "-f", f"run={saved.parent}"], check=True)

    with ThreadPoolExecutor() as pool:
        killed = pool.submit(kill_once_saved)
        result = materialise("training_run", model="trm", params=TINY_TRM | {"num_epochs": 40})
    killed.result()
    assert result.success
    assert result.retry_attempts_for_node("training_run") == 1
    (folder,) = home.glob("runs/parts/*/")
    assert "Going on from step" in (folder / "events.jsonl").read_text()


@pytest.mark.parametrize("corrupt", ["change", "delete"])
def test_data_that_changes_under_a_run_gives_no_model(
    parts, home, small_owlvit, monkeypatch, corrupt
):
    write, image = CocoRoboflow.write, parts / "train/synthetic_train_001.jpg"

    def write_then_spoil(dataset, path):
        write(dataset, path)
        image.unlink() if corrupt == "delete" else Image.new("RGB", (480, 360)).save(image)

    monkeypatch.setattr(CocoRoboflow, "write", write_then_spoil)
    asset, message = failure_with(params={"checkpoint": str(small_owlvit)})
    assert (asset, str(image) in message) == ("training_run", True)
    assert not list(home.glob("runs/*/*/model.*"))


def test_a_mistake_in_the_homes_settings_leaves_the_code_location_up(home):
    home.mkdir()
    (home / "coach.yaml").write_text("cron: 61 * * * *")
    schedule = assemble(PLAIN).resolve_schedule_def("retraining")
    assert schedule.default_status == dg.DefaultScheduleStatus.STOPPED
    assert f"{home / 'coach.yaml'}: Bad setting cron=" in schedule.description
    sensor = defs.resolve_sensor_def("housekeeping")
    with dg.DagsterInstance.ephemeral() as instance:
        for mistake in ("cron: 61 * * * *", "cron: 62 * * * *"):  # Each fails only one tick.
            (home / "coach.yaml").write_text(mistake)
            with pytest.raises(dg.Failure, match="cron="):
                sensor(dg.build_sensor_context(instance))
            assert "cron=" in sensor(dg.build_sensor_context(instance)).skip_message
    (home / "coach.yaml").write_text("cron: 30 3 * * 1\ntimezone: Europe/Berlin")
    schedule = assemble(PLAIN).resolve_schedule_def("retraining")
    assert (schedule.cron_schedule, schedule.execution_timezone) == ("30 3 * * 1", "Europe/Berlin")
    assert schedule.default_status == dg.DefaultScheduleStatus.RUNNING


def test_a_run_whose_process_died_is_ended_and_a_living_one_is_not(home, webhook):
    with open_instance(Home()) as instance:
        dead, alive = (
            create_run_for_test(
                instance, status=dg.DagsterRunStatus.STARTED, tags={"dagster/max_retries": "0"}
            ).run_id
            for _ in range(2)
        )
        with runs.claimed(runs.of_runs(Home()) / alive):
            (home / "state/running" / dead).touch()  # As a reboot leaves it.
            runs.reap(instance, Home())
            send_waiting(Home())
        assert instance.get_run_by_id(dead).is_failure
        assert not instance.get_run_by_id(alive).is_finished
    assert [(call["event"], call["dagster_run"]) for call in webhook] == [("failed", dead)]


def test_another_project_hangs_its_own_asset_on_a_prefixed_promotion(home):
    unpack(SAMPLES[-1], home)
    (example,) = (e for e in manual.runnable("operating") if "def deployed" in e.text)
    exec(example.text, names := {})
    own = dg.Definitions(
        assets=[dg.AssetSpec("dataset")],
        sensors=[dg.SensorDefinition("housekeeping", evaluation_fn=lambda: None)],
        resources={"settings": "theirs"},
        executor=dg.multiprocess_executor,
    )
    merged = dg.Definitions.merge(names["defs"], own)
    dg.Definitions.validate_loadable(merged)
    keys = {key.to_user_string() for key in merged.resolve_all_asset_keys()}
    assert keys == {"dataset", "photos", "deployed", *(f"vision/{key}" for key in KEYS)}

    assert merged.resolve_asset_graph().get(dg.AssetKey(["vision", "dataset"])).parent_keys == {
        dg.AssetKey("photos")
    }
    (file := home / "definitions.py").write_text(example.text)
    done = run(BIN / "dagster", "asset", "materialize", "-f", file, "--select=photos")
    assert done.returncode == 0, done.stderr
    instance, prefixed = dg.DagsterInstance.ephemeral(), dg.AssetKey(["vision", "promoted_model"])
    instance.add_dynamic_partitions("vision_datasets", ["parts"])
    before = dg.evaluate_automation_conditions(merged, instance)
    chosen = [dg.AssetKey(["vision", name]) for name in ("dataset", "validation_predictions")]
    (stored,) = Home().all_runs("parts")
    labels = stored.folder / "dataset.json"
    labels.write_text(labels.read_text().replace("/tmp/coach-sample", str(home)))
    stored.job().model_copy(update={"dataset_sha256": None}).write(stored.folder / "job.json")
    result = merged.resolve_job_def("vision_train_and_promote").execute_in_process(
        instance=instance, partition_key="parts", asset_selection=chosen
    )
    assert {event.asset_key for event in result.get_asset_materialization_events()} == {*chosen}
    instance.report_runless_asset_event(dg.AssetMaterialization(prefixed, partition="parts"))
    after = dg.evaluate_automation_conditions(merged, instance, cursor=before.cursor)
    assert (before.total_requested, after.get_requested_partitions(dg.AssetKey("deployed"))) == (
        0,
        {"parts"},
    )


def test_an_older_home_purges_failed_ticks_too_and_keeps_its_own_settings(home):
    own = "telemetry: {enabled: false}  # Mine.\n"
    Home().dagster.mkdir(parents=True)
    (path := Home().dagster / "dagster.yaml").write_text(
        f"{own}retention:\n  sensor:\n    purge_after_days: {{skipped: 2}}\n"
    )
    with open_instance(Home()) as instance:
        days = instance.get_tick_retention_settings(InstigatorType.SENSOR)
    assert (days[TickStatus.FAILURE], path.read_text().startswith(own)) == (30, True)
