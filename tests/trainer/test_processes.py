"""torchrun and torch.compile, inside the container."""

import pytest
import torch

from coach_pipeline import (
    Compact,
    CompactParams,
    ImageDataset,
    RunContext,
    TokenPairs,
    Trainer,
    TrainingError,
    Trm,
    TrmParams,
)
from coach_trainer.loop.weights import read_saved
from tests.support.helpers import TINY_TRM
from tests.support.training_tasks import of_type

pytestmark = pytest.mark.podman


def train(run, sudoku, processes=1, **params):
    """The last weights, the losses and the results, without waiting for the export."""
    context = RunContext(run, runner="podman", device="cpu", processes=processes)
    params = TrmParams(**TINY_TRM | {"num_epochs": 3, "log_interval": 1} | params)
    events = []
    for event in Trainer().train(Trm, TokenPairs.validate(sudoku), context, params):
        events.append(event)
        if event.type == "finished":
            break
    assert len(of_type(events, "started")) == 1
    losses = [step.loss for step in of_type(events, "step")]
    return read_saved(run / "checkpoint.pt")["weights"], losses, event.results


def test_two_processes_train_the_model_that_one_does(tmp_path, sudoku):
    shared = {"batch_size": 8, "gradient_accumulation": 2}
    alone = train(tmp_path / "alone", sudoku, **shared)
    # 100 examples, so that an epoch's last step leaves the second process none.
    weights, losses, _ = train(tmp_path / "run", sudoku, processes=2, **shared)
    assert losses == pytest.approx(alone[1], abs=1e-5)
    torch.testing.assert_close(weights, alone[0], atol=1e-5, rtol=0)


@pytest.mark.weights
def test_so_do_they_with_batch_norm(tmp_path, scratches):
    def weights_from(processes):
        run = tmp_path / str(processes)
        context = RunContext(run, runner="podman", device="cpu", processes=processes)
        exact = {"mixed_precision": False, "optimizer": "sgd", "time_limit": 0}
        params = CompactParams(image_size=96, num_epochs=1, epoch_size=24, **exact)
        devices = []
        for event in Trainer().train(Compact, ImageDataset.validate(scratches), context, params):
            if event.type == "started":
                devices.append(event.device_name)
            if event.type == "finished":
                break
        assert [name.startswith("2 x") for name in devices] == [processes == 2]
        return read_saved(run / "checkpoint.pt")["weights"]

    torch.testing.assert_close(weights_from(2), weights_from(1), atol=1e-3, rtol=1e-3)


def test_a_fault_among_two_processes_keeps_its_message(tmp_path, sudoku):
    with pytest.raises(TrainingError, match=r"NaN or infinite at step \d+, on line \d+ of train"):
        train(tmp_path / "run", sudoku, processes=2, gradient_accumulation=2, learning_rate=1e30)


def test_captured_steps_learn_what_eager_ones_do(tmp_path, sudoku):
    small = {"cycles": 1, "batch_size": 20}  # One small graph, as every batch has the same shape.
    _, eager, _ = train(tmp_path / "eager", sudoku, **small)
    _, losses, results = train(tmp_path / "captured", sudoku, capture=True, **small)
    assert (results["captured"], results["capture_failures"]) == (True, 0)
    assert losses == pytest.approx(eager, abs=1e-3)
