"""The defaults that a run gets on a GPU. Only the plan is made, so no card is needed."""

import shutil

import pytest

from coach_pipeline import Compact, CompactParams, ImageDataset, RunContext
from coach_pipeline.contract.events import ignore
from coach_pipeline.stages import training
from coach_pipeline.training.run_folder import Run
from coach_runtime.models.devices import Device


@pytest.fixture
def plan_on_gpu(compact_run, small_mobilenet, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "training_device", lambda _: Device("cuda", "a stand-in", ("0",)))
    dataset = ImageDataset.validate(compact_run.dataset)
    context = RunContext(tmp_path / "run", runner="local")

    def plan_on_gpu(**given):
        params = CompactParams(**{"checkpoint": str(small_mobilenet)} | given)
        return training.make_plan(Compact, dataset, context, params, ignore), params

    return plan_on_gpu


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, ["best", "large", 8]), ({"preset": "fast", "batch_size": 2}, ["fast", "small", 2])],
)
def test_they_fill_in_only_what_is_unset(plan_on_gpu, given, expected):
    plan, _ = plan_on_gpu(**given)
    assert [plan.job.params[name] for name in ("preset", "network", "batch_size")] == expected


def test_a_run_to_start_from_keeps_its_network(plan_on_gpu, compact_run):
    plan, _ = plan_on_gpu(checkpoint=str(compact_run.folder))
    assert (plan.job.params["preset"], plan.job.params["network"]) == ("best", "small")


@pytest.mark.parametrize(("network", "is_used"), [("large", True), ("small", False)])
def test_the_current_model_must_have_the_gpus_network(
    plan_on_gpu, compact_run, tmp_path, network, is_used
):
    current = Run(shutil.copytree(compact_run.folder, tmp_path / "current"))
    job = current.job()
    job.params["network"] = network
    job.write(current.folder / "job.json")
    plan, params = plan_on_gpu()
    events = []
    started = training.warm_start(plan, current, params, events.append)
    assert bool(started.initial_weights) == is_used
    assert ("set its own network=small" in events[0].message) != is_used
