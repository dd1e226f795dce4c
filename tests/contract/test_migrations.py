"""Runs that were stopped with values that are no longer settings."""

import shutil
from pathlib import Path

import pytest
import torch

from coach_pipeline.contract.migrations import OWLVIT_WITHOUT_PRESET
from coach_pipeline.home.layout import Home
from coach_pipeline.stages import training
from coach_pipeline.stages.project import Project
from coach_pipeline.training.run_folder import work_key
from coach_trainer.host import Lifeline, Stopped
from coach_trainer.job import run_job
from tests.support.helpers import read_json
from tests.support.training_tasks import of_type

# Each recipe's settings today, and what an earlier release stored for the same work.
CASES = {
    "owlvit": (OWLVIT_WITHOUT_PRESET | {"image_size": 64}, {"preset": None}),
    "sam3": ({"lora_preset": "standard", "negative_prompts": 0}, {"int8_features": True}),
}


@pytest.mark.parametrize("model", CASES)
def test_a_stopped_run_is_the_same_work_and_goes_on(request, home, dataset, monkeypatch, model):
    today, stored = CASES[model]
    base = request.getfixturevalue(f"small_{model}")
    Home(home).create(model)
    shutil.copytree(dataset, home / "datasets/parts")
    (home / "runs/parts").mkdir(parents=True)
    plans = []
    monkeypatch.setattr(training, "train", lambda active, plan: plans.append(plan))

    def project(**settings):
        return Project(Home(home), "parts", {"runner": "local", "device": "cpu", **settings})

    def train(job, lifeline):
        events = []
        places = {"run": run.folder, "cache": home / "cache", "base": base, "host_root": Path("/")}
        run_job(job, events.append, lifeline, **places)
        return events

    settings = {"params": today | {"checkpoint": str(base), "num_epochs": 1}}
    run = project(**settings).train()
    run.folder.mkdir()
    job = plans[0].job
    plans[0].dataset.write(run.folder / "dataset.json")
    cut = Lifeline()
    cut._cut.set()
    with pytest.raises(Stopped):
        train(job, cut)
    job.model_copy(update={"params": job.params | stored}).write(run.folder / "job.json")
    checkpoint = torch.load(run.folder / "checkpoint.pt")
    checkpoint["work"] |= stored
    torch.save(checkpoint, run.folder / "checkpoint.pt")
    assert read_json(run.folder / "job.json")["params"].items() >= stored.items()

    assert project(**settings).train() == project(resume=True).train() == run
    assert {work_key(plan.job) for plan in plans} == {work_key(run.job())}
    assert [step.step for step in of_type(train(run.job(), Lifeline()), "step")] == [2]
