"""Which runs from before revisions go on, count as done, or are trained again."""

import json
from dataclasses import replace

import pytest

from coach_pipeline import Compact
from coach_pipeline.contract.events import ignore
from coach_pipeline.home.layout import Home
from coach_pipeline.recipes.catalogue import BUILT_IN
from coach_pipeline.stages.project import Project
from coach_pipeline.training.runners import JobResult
from tests.support.helpers import read_json


@pytest.fixture
def train(tmp_path, dataset, monkeypatch):
    """Train `compact`, with a stand-in for the trainer that leaves only a checkpoint."""
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text("{}")
    (tmp_path / "base/model.safetensors").write_text("weights")

    class StandIn:
        def run(self, request):
            request.job.write(request.run.folder / "job.json")
            (request.run.folder / "checkpoint.pt").touch()
            return JobResult()

    monkeypatch.setitem(BUILT_IN, "compact", replace(Compact, revision=1))
    Home().create()
    params = {"checkpoint": str(tmp_path / "base"), "image_size": 96}
    given = {"model": "compact", "runner": "local", "params": params}

    def train(emit=ignore, **settings):
        project = Project(Home(), "parts", given | settings, dataset)
        project.emit = emit
        project.runner = StandIn()
        return project.train()

    return train


def from_before_revisions(run, *, is_stopped, **params):
    job = read_json(run.folder / "job.json")
    del job["revision"], job["size_is_longer_side"]
    job |= {"trainer_key": "a hash of the code", "params": job["params"] | params}
    (run.folder / "job.json").write_text(json.dumps(job))
    if is_stopped:
        (run.folder / "training.json").unlink()
    return run


def test_work_is_done_until_the_revision_is_raised(train, monkeypatch):
    first = train()
    assert (train(), first.job().size_is_longer_side) == (first, False)
    monkeypatch.setitem(BUILT_IN, "compact", replace(Compact, revision=2))
    second = train()
    assert (second == first, second.job().revision) == (False, 2)


def test_a_finished_run_is_trained_again_unless_it_is_resumed(train):
    old = from_before_revisions(train(), is_stopped=False)
    events = []
    assert train(events.append, resume=True) == old
    assert "It was done by another trainer" in str(events)
    assert old.job().size_is_longer_side
    new = train()
    assert (new == old, new.job().size_is_longer_side) == (False, False)


@pytest.mark.parametrize("resume", [False, True])
def test_a_stopped_run_goes_on_as_it_began_however_often_it_stops(train, resume):
    old = from_before_revisions(train(), is_stopped=True)
    assert train(resume=resume) == old
    (old.folder / "training.json").unlink()
    assert train(resume=resume) == old
    assert old.record().job.size_is_longer_side
    assert train() != old  # It is not what this image_size now asks for.


def test_resume_keeps_flips_and_work_that_a_new_run_would_not_have(train, monkeypatch):
    old = from_before_revisions(train(), is_stopped=True, horizontal_flips=False)
    monkeypatch.setitem(BUILT_IN, "compact", replace(Compact, revision=2))
    assert train(resume=True) == old
    assert old.record().job.params["horizontal_flips"] is False
