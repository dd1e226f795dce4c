import pytest
import torch

from coach_pipeline import Epoch, ModelError, Params, Step, TrainingError
from coach_trainer.lifeline import Stopped
from coach_trainer.loop.train import Loop
from coach_trainer.loop.weights import load_weights
from tests.sessions import make_session


class Line:
    """Fits y = 3x, with scores and faults to order."""

    example_names = tuple(f"{n}.jpg" for n in range(8))

    def __init__(self, scores=None, dropout=0.0, nan_from_epoch=None):
        self.model = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(1, 1))
        self.scores, self.nan_from_epoch, self.weights_by_epoch = scores, nan_from_epoch, []

    def prepare(self):
        pass

    def losses(self, examples, epoch):
        x = torch.tensor(examples, dtype=torch.float32)[:, None]
        scale = float("nan") if epoch == self.nan_from_epoch else 1
        return {"error": scale * (self.model(x) - 3 * x).square().mean()}

    def validate(self):
        self.weights_by_epoch.append(self.weight)
        return {
            "score": self.scores[len(self.weights_by_epoch) - 1] if self.scores else self.weight
        }

    @property
    def weight(self):
        return self.model[1].weight.item()


def fit(run, task_options=None, stop_at=None, **params):
    params = Params(**{"num_epochs": 4, "learning_rate": 0.1} | params)
    events = []

    def emit(event):
        events.append(event)
        if isinstance(event, Step) and event.step == stop_at:
            session.lifeline._cut.set()

    session = make_session(run, params, emit=emit)
    task = Line(**task_options or {})
    return task, Loop(task, params, session).train(), events


def test_the_rate_warms_up_and_decays_while_the_loss_falls(tmp_path):
    _, results, events = fit(tmp_path, num_epochs=10, warmup_fraction=0.1)
    rates = [event.learning_rate for event in events if isinstance(event, Step)]
    assert rates[:4] == pytest.approx([0.025, 0.05, 0.075, 0.1])
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert rates[-1] < 0.001
    assert results["final_loss"] < next(e.loss for e in events if isinstance(e, Epoch)) / 2


def test_early_stopping_keeps_the_best_weights(tmp_path):
    task, results, _ = fit(
        tmp_path, {"scores": [1, 5, 2, 3, 9]}, num_epochs=5, early_stop_patience=2
    )
    assert (results["epochs"], results["best_epoch"], results["stopped_early"]) == (4, 2, True)
    load_weights(task.model, tmp_path / "model.pt")
    assert task.weight == task.weights_by_epoch[1] != task.weights_by_epoch[3]


@pytest.mark.parametrize("stop_at", [1, 4, 6])
def test_a_stopped_run_goes_on_to_the_same_weights(tmp_path, stop_at):
    unbroken, expected, _ = fit(tmp_path / "unbroken", {"dropout": 0.3})
    with pytest.raises(Stopped):
        fit(tmp_path / "broken", {"dropout": 0.3}, stop_at)
    resumed, results, events = fit(tmp_path / "broken", {"dropout": 0.3})
    assert next(event.step for event in events if isinstance(event, Step)) == stop_at + 1
    assert (resumed.weight, results["final_loss"]) == (unbroken.weight, expected["final_loss"])


def test_accumulation_equals_a_larger_batch(tmp_path):
    large, *_ = fit(tmp_path / "large", batch_size=6, max_grad_norm=1e9)
    accumulated, *_ = fit(
        tmp_path / "small", batch_size=2, gradient_accumulation=3, max_grad_norm=1e9
    )
    assert accumulated.weight == pytest.approx(large.weight, abs=1e-5)


def test_a_nan_names_its_batch_and_keeps_the_best_weights(tmp_path):
    with pytest.raises(TrainingError, match=r"NaN or infinite at step 5, on \d.jpg, \d.jpg. Lower"):
        fit(tmp_path, {"nan_from_epoch": 1})
    assert load_weights(Line().model, tmp_path / "model.pt")["weights"]["1.weight"].isfinite()


def test_weights_that_do_not_fit_are_refused(tmp_path):
    fit(tmp_path)
    with pytest.raises(ModelError, match="does not fit"):
        load_weights(torch.nn.Linear(1, 1), tmp_path / "model.pt")
    (tmp_path / "model.pt").write_bytes((tmp_path / "model.pt").read_bytes()[:99])
    with pytest.raises(ModelError, match="damaged"):
        load_weights(Line().model, tmp_path / "model.pt")
