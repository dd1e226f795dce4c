"""Small tasks for the loop."""

import torch

from coach_pipeline import Params
from coach_trainer.loop import Callback, Loop, TrainingTask


class Line(TrainingTask):
    """Fits y = 3x, with scores and faults to order."""

    example_names = tuple(f"{n}.jpg" for n in range(8))

    def __init__(self, scores=None, dropout=0.0, nan_on=None, **params):
        torch.manual_seed(0)
        self.params = Params(**{"num_epochs": 4, "learning_rate": 0.1} | params)
        self.model = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(1, 1))
        self.scores, self.nan_on = scores, nan_on
        self.weights_by_epoch, self.seen = [], []

    def losses(self, examples, epoch):
        self.seen += examples
        x = torch.tensor(examples, dtype=torch.float32)[:, None]
        scale = float("nan") if self.nan_on in [(epoch, n) for n in examples] else 1
        return {"error": scale * (self.model(x) - 3 * x).square().mean()}

    def validate(self):
        self.weights_by_epoch.append(self.weight)
        return {
            "score": self.scores[len(self.weights_by_epoch) - 1] if self.scores else self.weight
        }

    @property
    def weight(self):
        return self.model[1].weight.item()


class At(Callback):
    """Calls `action(loop)` after one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, loop, step):
        if step.step == self.step:
            self.action(loop)


def fit(task, folder, **options):
    """Returns the history and the events."""
    events = []
    return Loop(task, folder, emit=events.append, **options).train(), events


def of_type(events, kind):
    return [event for event in events if event.type == kind]
