"""Each detector on images that it never trained on, with a floor near what it reaches."""

import json

import pytest

from coach_pipeline import OwlVit, OwlVitParams, Sam3Params
from coach_pipeline.datasets.synthetic import write_synthetic_scratches
from coach_pipeline.training.base_weights import find_fetched
from coach_trainer.detection import losses, refiner
from coach_trainer.loop import Loop
from coach_trainer.recipes import owlvit
from coach_trainer.recipes.sam3 import model as sam3
from tests.support.helpers import BIN, SHARED_DATA, link_slice, read_json, run
from tests.support.sessions import make_session
from tests.support.small_models import SAM3_MEMORISES

OWLVIT = {"preset": "fast", "num_epochs": 12, "precisions": []}
OWLVIT_FLOOR = 0.25  # It reaches AP 0.30, and 0.06 without its box loss.


@pytest.fixture
def blood(home):
    """A slice of BCCD, by links, under a name that would break a careless mount."""
    link_slice(
        SHARED_DATA / "bccd", folder := home / "datasets/blood 'cells': é", train=32, valid=16
    )
    return folder


@pytest.mark.podman
@pytest.mark.weights
@pytest.mark.shared_data
def test_owlvit_learns_blood_cells_through_dagsters_own_command(blood, home):
    settings = {"model": "owlvit", "compare": False, "promote": False, "params": OWLVIT}
    (blood / "coach.yaml").write_text(json.dumps(settings))
    command = ["asset", "materialize", "-m", "coach_pipeline.definitions", "--select", "*"]
    done = run(BIN / "dagster", *command, "--partition", blood.name)
    assert done.returncode == 0, done.stderr
    (run_dir,) = (home / "runs" / blood.name).glob("*/")
    assert read_json(run_dir / "job.json")["runner"] == "podman"
    assert read_json(run_dir / "metrics.json")["ap"] > OWLVIT_FLOOR
    assert not (home / "models").exists()
    assert len(read_json(run_dir / "unrelated.json")["prompts"]) == 10


@pytest.mark.weights
@pytest.mark.shared_data
def test_without_its_box_loss_owlvit_falls_under_that_floor(blood, tmp_path, monkeypatch):
    monkeypatch.setattr(refiner, "GIOU_WEIGHT", 0)
    monkeypatch.setattr(owlvit, "box_losses", lambda *boxes: ({}, losses.box_losses(*boxes)[1]))
    params, base = OwlVitParams(**OWLVIT), find_fetched(OwlVit.base_model)
    session = make_session(tmp_path / "run", params, base=base, dataset=blood)
    assert Loop(owlvit.recipe(session), session.run).train().best.metrics["ap"] < OWLVIT_FLOOR / 2


def test_sam3_learns_synthetic_scratches(small_sam3, tmp_path):
    """From random weights it reaches AP50 0.32, and 0.00 without its box loss."""
    write_synthetic_scratches(tmp_path / "data", train=96, valid=16, boldness=6)
    params = Sam3Params(**SAM3_MEMORISES | {"num_epochs": 3, "negative_prompts": 0})
    session = make_session(tmp_path / "run", params, base=small_sam3, dataset=tmp_path / "data")
    metrics = Loop(sam3.recipe(session), session.run).train().best.metrics
    assert metrics["ap50"] > 0.15
    assert metrics["mask_ap50"] > 0.15
