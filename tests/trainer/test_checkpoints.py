import resource
import signal

import pytest
import torch

from coach_pipeline import ModelError, SettingsError
from coach_trainer.host import Stopped
from coach_trainer.loop import Callback, Loop
from tests.support.training_tasks import At, Line, fit, of_type

LIVELY = {"dropout": 0.3, "moving_average": 0.9}


def interrupt(task, folder, step, **options):
    loop = Loop(task, folder, interrupted=lambda: loop.position.steps == step, **options)
    with pytest.raises(Stopped):
        loop.train()


@pytest.fixture
def unbroken(tmp_path):
    history, _ = fit(task := Line(**LIVELY), tmp_path / "unbroken")
    return task.weight, [(epoch.loss, epoch.metrics) for epoch in history.epochs]


def resume(folder):
    history, events = fit(task := Line(**LIVELY), folder)
    return (task.weight, [(epoch.loss, epoch.metrics) for epoch in history.epochs]), events


@pytest.mark.parametrize("step", [1, 4, 6])
def test_a_stopped_run_goes_on_to_the_same_weights(tmp_path, unbroken, step):
    interrupt(Line(**LIVELY), tmp_path, step)
    result, events = resume(tmp_path)
    assert of_type(events, "step")[0].step == step + 1
    assert result == unbroken


@pytest.mark.parametrize(
    "damage", [lambda b: b[:999], lambda b: b"", lambda b: b[:300] + b[:299:-1]]
)
def test_a_torn_checkpoint_falls_back_to_the_one_before(tmp_path, unbroken, damage):
    interrupt(Line(**LIVELY), tmp_path, 6)
    path = tmp_path / "checkpoint.pt"
    path.write_bytes(damage(path.read_bytes()))
    result, events = resume(tmp_path)
    assert "goes back to the one before" in of_type(events, "warning")[0].message
    assert of_type(events, "step")[0].step == 5
    assert result == unbroken


def test_patience_and_live_values_outlast_a_restart(tmp_path):
    slower = At(2, lambda loop: loop.set(learning_rate=0.001, early_stop_patience=2))
    interrupt(Line([5, 1], schedule="constant"), tmp_path, 9, callbacks=[slower])
    history, events = fit(Line([1, 9], schedule="constant"), tmp_path)
    assert (len(history.epochs), history.best.epoch) == (3, 1)
    assert {event.learning_rate for event in of_type(events, "step")} == {0.001}


def test_a_callback_keeps_its_state_whatever_its_name(tmp_path):
    class LossHistory(Callback):
        steps = 0

        def on_step(self, loop, step):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    interrupt(Line(), tmp_path, 6, callbacks=[LossHistory()])
    counter = LossHistory()
    history, _ = fit(Line(), tmp_path, callbacks=[counter])
    assert (counter.steps, len(history.epochs)) == (16, 4)


def test_checkpoints_come_by_time_too(tmp_path):
    for seconds, steps in ((0, {1, 2, 3, 4}), (1000, {4})):
        _, events = fit(Line(num_epochs=1, checkpoint_seconds=seconds), tmp_path / str(seconds))
        assert {event.step for event in of_type(events, "checkpoint")} == steps


def test_a_checkpoint_holds_only_what_training_changes(tmp_path):
    task = Line()
    task.model[1].bias.requires_grad_(False)
    fit(task, tmp_path)
    assert list(torch.load(tmp_path / "checkpoint.pt", weights_only=True)["weights"]) == [
        "1.weight"
    ]


def test_pickled_code_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    torch.save({"format_version": 1, "weights": Trap()}, tmp_path / "checkpoint.pt")
    _, events = fit(Line(), tmp_path)
    assert "damaged" in of_type(events, "warning")[0].message
    assert not (tmp_path / "sprung").exists()


def test_other_work_is_refused_by_name(tmp_path):
    interrupt(Line(), tmp_path, 2, data_id="a")
    with pytest.raises(SettingsError, match="batch_size was 2 and is now 4; the dataset has chang"):
        Loop(Line(batch_size=4), tmp_path, data_id="b")
    wider = Line()
    wider.model[1] = torch.nn.Linear(1, 2)
    with pytest.raises(ModelError, match=r"another shape, such as 1\.bias"):
        Loop(wider, tmp_path, data_id="a")
    assert Loop(Line(log_interval=9), tmp_path, data_id="a").snapshot().step == 2


def test_a_finished_run_says_so(tmp_path):
    first, _ = fit(Line(), tmp_path)
    again, events = fit(task := Line(), tmp_path)
    assert (again, task.seen) == (first, [])
    assert events[0].message == "This run is finished, at step 16."


def test_a_full_disk_leaves_the_last_checkpoints_whole(tmp_path, unbroken):
    loop = Loop(Line(**LIVELY), tmp_path / "run")
    loop.train_epoch(), loop.train_epoch(), loop.train_step()
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    # A size limit makes the kernel cut a write short, as a full disk does.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            loop.save_checkpoint()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before
    assert resume(tmp_path / "run")[0] == unbroken


def test_a_checkpoint_whose_processes_each_took_a_whole_step_keeps_its_step_size(tmp_path):
    fit(unbroken := Line(gradient_accumulation=2), tmp_path / "unbroken")
    interrupt(Line(gradient_accumulation=2), tmp_path, 3)
    saved = torch.load(tmp_path / "checkpoint.pt")
    saved["work"] |= {"gradient_accumulation": 1, "the number of processes": 2}
    torch.save(saved, tmp_path / "checkpoint.pt")
    interrupt(Line(), tmp_path, 5)
    fit(resumed := Line(), tmp_path)
    assert resumed.weight == unbroken.weight
