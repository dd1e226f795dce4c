"""Which card gets the work, from what a stand-in for nvidia-smi says."""

import json
import tomllib

import pytest
from packaging.requirements import Requirement

from coach_pipeline import (
    Compact,
    CompactParams,
    ImageDataset,
    RunContext,
    SettingsError,
    SetupError,
    TokenPairs,
    TrmParams,
)
from coach_pipeline.contract.events import Warned, ignore
from coach_pipeline.doctor import checks
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.stages.training import make_plan
from coach_pipeline.training.run_folder import work_key
from coach_pipeline.training.runners import local_environment
from coach_runtime.models.devices import VISIBLE, choose_device
from coach_trainer import small_models
from tests.support.helpers import ROOT, coach

pytestmark = pytest.mark.usefixtures("two_cards")
UPGRADED = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"


def plan(sudoku, tmp_path, emit=ignore, batches=2, **where):
    recipe, context = find_recipe("trm"), RunContext(tmp_path / "run", runner="local", **where)
    return make_plan(
        recipe, TokenPairs.validate(sudoku), context, TrmParams(gradient_accumulation=batches), emit
    )


@pytest.fixture
def doctor(home, program, monkeypatch):
    program("podman", "exit 1")
    monkeypatch.setattr(checks, "probe_provider", str)

    def examine(settings=""):
        home.mkdir(exist_ok=True)
        (home / "coach.yaml").write_text(f"runner: local\n{settings}")
        return {c.pop("name"): c for c in json.loads(coach("doctor", "--json").stdout)["checks"]}

    return examine


@pytest.mark.parametrize(
    ("visible", "gpus", "used", "ordinal"),
    [
        (None, "all", "0,1", 0),
        (None, "1", "1", 1),
        (None, "GPU-bb", "1", 1),
        ("1", "all", "1", 0),
        ("1,0", "0", "0", 1),
        ("GPU-bbbb", "1", "1", 0),
        ("1,7,0", "all", "1", 0),
    ],
)
def test_the_trainer_gets_the_cards_that_gpus_and_cuda_visible_devices_leave(
    sudoku, tmp_path, monkeypatch, visible, gpus, used, ordinal
):
    if visible:
        monkeypatch.setenv(VISIBLE, visible)
    planned = plan(sudoku, tmp_path, gpus=gpus)
    environment = local_environment(planned.program, RunContext(tmp_path, gpus=gpus))
    assert (planned.job.device, planned.job.processes) == ("cuda", len(used.split(",")))
    assert (environment[VISIBLE], environment["CUDA_DEVICE_ORDER"]) == (used, "PCI_BUS_ID")
    assert choose_device("auto", gpus).ordinal == ordinal


def test_more_cards_change_neither_the_step_nor_the_work(sudoku, tmp_path):
    one, both = (plan(sudoku, tmp_path, gpus=gpus).job for gpus in ("1", "all"))
    assert (one.processes, both.processes, work_key(one)) == (1, 2, work_key(both))
    events = []
    assert plan(sudoku, tmp_path, events.append, batches=1).job.processes == 1
    assert "Training in 1 of 2 processes" in str(events)


def test_compact_has_defaults_for_a_card_which_a_run_keeps_on_any_device(dataset, tmp_path):
    small_models.save_small_mobilenet(tmp_path)
    (run := tmp_path / "run").mkdir()

    def job_on(device, **params):
        context = RunContext(run, runner="local", device=device)
        params = CompactParams(checkpoint=tmp_path, **params)
        return make_plan(Compact, ImageDataset.validate(dataset), context, params, ignore).job

    def chosen(job):
        return [job.params[name] for name in ("preset", "network", "batch_size")]

    assert chosen(job_on("cpu")) == ["balanced", "small", 4]
    assert chosen(job_on("cuda")) == ["best", "large", 8]
    assert chosen(job_on("cuda", preset="fast")) == ["fast", "small", 8]
    job_on("cuda").write(run / "job.json")
    assert chosen(job_on("cpu")) == ["best", "large", 8]


def test_a_hidden_card_is_never_used(monkeypatch):
    monkeypatch.setenv(VISIBLE, "1")
    with pytest.raises(SettingsError, match="offer only 1"):
        choose_device("auto", "0")
    monkeypatch.setenv(VISIBLE, "")
    assert choose_device("auto").kind == "cpu"
    with pytest.raises(SetupError, match="CUDA_VISIBLE_DEVICES hides every GPU"):
        choose_device("cuda")


def test_a_failing_nvidia_smi_is_not_taken_for_having_no_gpu(program, doctor, sudoku, tmp_path):
    program("nvidia-smi", UPGRADED)
    events = []
    assert plan(sudoku, tmp_path, events.append).job.device == "cpu"
    (warning,) = (event.message for event in events if isinstance(event, Warned))
    assert "version mismatch). Restart the machine" in warning
    with pytest.raises(SetupError, match="Restart the machine"):
        choose_device("cuda")
    assert doctor()["gpu"]["status"] == "error"


def test_a_driver_without_a_card_is_no_fault(program):
    program("nvidia-smi", "echo No devices were found; exit 6")
    device = choose_device("auto")
    assert (device.kind, device.fell_back) == ("cpu", False)


@pytest.mark.parametrize(
    ("gpus", "status", "words"), [("all", "error", "CUDA 13 needs 7.5"), ("1", "ok", "8.6")]
)
def test_doctor_refuses_a_card_that_cuda_13_dropped(doctor, gpus, status, words):
    found = doctor(f"gpus: '{gpus}'")["gpu generation"]
    assert (found["status"], words in found["message"]) == (status, True)


@pytest.mark.parametrize(
    ("system", "machine", "package"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
    ],
)
def test_only_x86_linux_is_given_onnx_runtimes_gpu_wheel(system, machine, package):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = map(Requirement, project["dependencies"] + project["optional-dependencies"]["cuda"])
    platform = {"sys_platform": system, "platform_machine": machine}
    chosen = {n.name for n in needs if "onnxruntime" in n.name and n.marker.evaluate(platform)}
    assert chosen == {package}
