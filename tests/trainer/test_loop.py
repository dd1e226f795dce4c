"""The loop, used by itself."""

import re
import time

import pytest
import safetensors.torch
import torch

from coach_pipeline import ModelError, TrainingError
from coach_trainer.loop import Callback, Loop
from coach_trainer.loop.weights import load_weights, read_saved
from tests.support.helpers import ROOT
from tests.support.training_tasks import At, Line, fit, of_type


def test_the_docs_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/loop.md").read_text(), re.DOTALL)[1]
    exec(example, names := {})
    assert names["history"].final_loss < 0.01


@pytest.mark.parametrize(
    ("schedule", "later"),
    [("cosine", [0.1, 0.085355, 0.05]), ("linear", [0.1, 0.075, 0.05]), ("constant", [0.1] * 3)],
)
def test_the_rate_warms_up_and_follows_its_schedule(tmp_path, schedule, later):
    history, events = fit(Line(num_epochs=10, warmup_fraction=0.1, schedule=schedule), tmp_path)
    rates = [event.learning_rate for event in of_type(events, "step")]
    assert rates[:4] == pytest.approx([0.025, 0.05, 0.075, 0.1])
    assert rates[4:23:9] == pytest.approx(later, abs=1e-6)
    assert history.final_loss < history.epochs[0].loss / 2


@pytest.mark.parametrize(
    ("params", "kind", "options"),
    [
        ({"optimizer": "sgd", "nesterov": True}, "SGD", {"momentum": 0.9, "nesterov": True}),
        ({"optimizer": "sgd", "momentum": 0}, "SGD", {}),
        ({"optimizer": "adam", "beta2": 0.5}, "Adam", {"betas": (0.9, 0.5)}),
        ({"optimizer": "adamw", "epsilon": 0.1}, "AdamW", {"eps": 0.1}),
    ],
)
def test_each_optimiser_equals_a_bare_loop(tmp_path, params, kind, options):
    flat = {"schedule": "constant", "warmup_fraction": 0, "weight_decay": 0.2, "max_grad_norm": 9}
    task, bare = Line(**flat, **params), Line()
    fit(task, tmp_path)
    layer = bare.model[1]
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "weight_decay": 0}]
    optimiser = getattr(torch.optim, kind)(groups, lr=0.1, weight_decay=0.2, **options)
    for batch in zip(task.seen[::2], task.seen[1::2], strict=True):
        bare.losses(batch, 0)["error"].backward()
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 9)
        optimiser.step()
        optimiser.zero_grad()
    assert task.weight == pytest.approx(bare.weight, abs=1e-5)


def test_accumulation_equals_a_larger_batch(tmp_path):
    plain = {"optimizer": "sgd", "learning_rate": 0.001, "max_grad_norm": None}
    large, small = Line(batch_size=6, **plain), Line(gradient_accumulation=3, **plain)
    fit(large, tmp_path / "large")
    fit(small, tmp_path / "small")
    assert small.weight == pytest.approx(large.weight, abs=1e-6)


def test_the_order_follows_from_the_seed_and_the_epoch(tmp_path):
    first, again, other = Line(), Line(), Line(seed=1)
    for name, task in enumerate((first, again, other)):
        fit(task, tmp_path / str(name))
    assert first.seen == again.seen != other.seen
    assert first.seen[:8] != first.seen[8:16]
    assert sorted(first.seen[8:16]) == list(range(8))


def test_the_moving_average_is_validated_and_kept_but_never_trained_on(tmp_path):
    plain, averaged = Line(), Line(moving_average=0.5)
    expected = [plain.weight]

    class Average(Callback):
        def on_step(self, loop, step):
            decay = min(0.5, step.step / (9 + step.step))
            expected.append(decay * expected[-1] + (1 - decay) * plain.weight)

    fit(plain, tmp_path / "plain", callbacks=[Average()])
    fit(averaged, tmp_path)
    assert averaged.weight == plain.weight
    assert averaged.weights_by_epoch == pytest.approx(expected[4::4])
    assert read_saved(tmp_path / "model.pt")["weights"]["1.weight"] == averaged.weights_by_epoch[-1]


@pytest.mark.parametrize(("interval", "steps"), [(0, []), (5, [5, 10, 15])])
def test_log_interval_thins_the_steps_but_not_the_epochs(tmp_path, interval, steps):
    _, events = fit(Line(log_interval=interval), tmp_path)
    assert [event.step for event in of_type(events, "step")] == steps
    assert len(of_type(events, "epoch")) == 4


def test_early_stopping_keeps_the_best_weights_in_both_formats(tmp_path):
    task = Line([1, 5, 2, 3, 9], num_epochs=5, early_stop_patience=2)
    history, _ = fit(task, tmp_path)
    assert (len(history.epochs), history.best.epoch) == (4, 2)
    assert history.stop_reason == "no better score in 2 epochs"
    load_weights(task.model, tmp_path / "model.pt")
    assert task.weight == task.weights_by_epoch[1] != task.weights_by_epoch[3]
    assert safetensors.torch.load_file(tmp_path / "model.safetensors")["1.weight"] == task.weight


def test_metrics_and_callbacks_get_their_turns(tmp_path):
    calls = []

    class Listener(Callback):
        def on_step(self, loop, step):
            calls.append(step.step)

        def on_epoch(self, loop, epoch):
            calls.append(list(epoch.metrics))

        def on_finish(self, loop, history):
            calls.append(history.stop_reason)

    stop = At(5, lambda loop: loop.request_stop("enough"))
    fit(Line(), tmp_path, callbacks=[Listener(), stop], metrics={"double": lambda t: 2 * t.weight})
    assert calls == [1, 2, 3, 4, ["score", "double"], 5, ["score", "double"], "enough"]


def test_stepping_by_hand_equals_train(tmp_path):
    expected, _ = fit(whole := Line(dropout=0.3), tmp_path / "whole")
    loop = Loop(task := Line(dropout=0.3), tmp_path)
    assert [loop.train_step().epoch for _ in range(6)] == [1, 1, 1, 1, 2, 2]
    assert (loop.snapshot().step, loop.snapshot().epochs_done) == (6, 1)
    assert [loop.train_epoch().step for _ in range(3)] == [8, 12, 16]
    assert (loop.finish().final_loss, task.weight) == (expected.final_loss, whole.weight)
    with pytest.raises(TrainingError, match="finished"):
        loop.train_step()


def test_throughput_counts_the_tasks_unit_and_only_the_steps(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds
        return 0

    class Slow(Line):
        unit, units_per_example = "tokens", 10

        def losses(self, examples, epoch):
            spend(2 if self.seen else 10)
            return super().losses(examples, epoch)

    pause = At(2, lambda loop: spend(1000))
    loop = Loop(Slow(), tmp_path, callbacks=[pause], metrics={"slow": lambda task: spend(100)})
    assert loop.train_epoch().units_per_second == 80 / 16
    state = loop.snapshot()
    assert (state.unit, state.step_seconds_mean, state.step_seconds_median) == ("tokens", 4, 2)
    assert state.step_seconds_p95 == pytest.approx(8.8)
    assert state.seconds_left == 12 * 4 + 3 * 100


def test_a_nan_names_its_batch_and_keeps_the_best_weights(tmp_path):
    task = Line(nan_on=(1, 5))
    with pytest.raises(TrainingError, match=r"NaN or infinite at step \d, on .*5\.jpg.* Lower"):
        fit(task, tmp_path)
    assert read_saved(tmp_path / "model.pt")["weights"]["1.weight"] == task.weights_by_epoch[0]


def test_weights_that_do_not_fit_are_refused(tmp_path):
    fit(Line(), tmp_path)
    with pytest.raises(ModelError, match="does not fit"):
        load_weights(torch.nn.Linear(1, 1), tmp_path / "model.pt")
    (tmp_path / "model.pt").write_bytes((tmp_path / "model.pt").read_bytes()[:99])
    with pytest.raises(ModelError, match="damaged"):
        load_weights(Line().model, tmp_path / "model.pt")


def test_a_failed_capture_is_counted_and_the_run_goes_on_eagerly(tmp_path, monkeypatch):
    from torch._inductor import config

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setattr(config.cpp, "cxx", (str(tmp_path / "no-compiler"),))
    fit(eager := Line(), tmp_path / "eager")
    events, task = [], Line(capture=True)
    loop = Loop(task, tmp_path, emit=events.append, callbacks=[At(3, Loop.recapture)])
    loop.train()
    state = loop.snapshot()
    assert (state.captured, state.capture_failures, task.weight) == (False, 2, eager.weight)
    assert "compiler" in state.capture_failure
    assert "Capture failed (2 so far)" in of_type(events, "warning")[-1].message
