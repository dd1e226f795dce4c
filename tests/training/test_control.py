"""Live commands."""

import json
import math
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coach_pipeline import (
    Control,
    Params,
    RunContext,
    SettingsError,
    Step,
    TokenPairs,
    Trainer,
    TrainingError,
    Trm,
    TrmParams,
)
from coach_pipeline.contract.commands import check_live
from coach_pipeline.definitions import defs
from coach_pipeline.training.run_folder import Run
from tests.support.helpers import BIN, TINY_TRM, coach, read_json, wait_until
from tests.support.training_tasks import Line, fit, of_type

ENDLESS = {**TINY_TRM, "num_epochs": 10**6, "log_interval": 1}


@given(st.text() | st.floats() | st.none() | st.booleans())
def test_a_live_value_is_in_range_or_refused(value):
    try:
        (rate,) = check_live(Params.live, {"learning_rate": value}).values()
    except SettingsError:
        return
    assert 0 < rate <= 10
    assert math.isclose(rate, float(value))


def test_the_trainer_refuses_bad_commands_and_goes_on(tmp_path):
    commands = [
        {"action": "set", "values": {"learning_rate": 0.5, "batch_size": 4}},
        {"action": "set", "values": {"learning_rate": -1}},
        {"action": "set", "values": {"log_interval": 1.5}},
        {"action": "dance"},
    ]
    lines = [json.dumps({"id": "x", **command}) for command in commands]
    (tmp_path / "control.jsonl").write_text("\n".join(["\0torn", *lines, '{"id": "unfinis']))
    _, events = fit(task := Line(), tmp_path)
    fit(untouched := Line(), tmp_path / "untouched")
    assert [answer.accepted for answer in of_type(events, "control")] == [False] * 4
    assert len(of_type(events, "warning")) == 1
    assert task.weight == untouched.weight


@pytest.mark.podman
def test_a_run_in_a_container_is_steered_and_then_exported_and_scored(sudoku, home):
    command = [
        BIN / "coach",
        "train",
        sudoku,
        "--json",
        "--set=runner=podman",
        "--set=promote=false",
    ]
    command += [f"--set={name}={value}" for name, value in ENDLESS.items()]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as host:
        try:
            (saved,) = wait_until(lambda: list(home.glob("runs/*/*/checkpoint.pt")), 600)
            run = Run(saved.parent)

            def steps():
                return of_type(run.events(), "step")

            def control(*arguments):
                return json.loads(coach("control", *arguments, "--json").stdout)

            paused_at = control("sudoku", "pause")["step"]
            assert "Choose from: early" in control(sudoku, "set", "width=32")["error"]
            assert "from 1e-12 to 10" in control(run.folder, "set", "learning_rate=nan")["error"]
            assert coach("control", "sudoku", "set").exit_code == 2
            assert control(run.folder.name, "set", "learning_rate=3e-5")["ok"]
            time.sleep(0.5)
            assert steps()[-1].step == paused_at
            form = {"run": "sudoku", "action": "resume"}
            defs.resolve_job_def("control_training").execute_in_process(
                {"ops": {"command": {"config": form}}}
            )
            assert wait_until(lambda: steps()[paused_at:])[0].learning_rate == 3e-5

            set_at = Control(run.folder).set(learning_rate=0.001, halt_weight=0).step
            next_step = wait_until(lambda: steps()[set_at:])[0]
            assert (next_step.learning_rate, next_step.terms["halting"]) == (0.001, 0)
            assert Control(run.folder).checkpoint().accepted
            stopped_at = control("sudoku", "stop")["step"]
            result = json.loads(host.communicate(timeout=300)[0])
        finally:
            host.kill()
    assert (result["runner"], steps()[-1].step) == ("podman", stopped_at)
    assert result["metrics"]["exact_match"] == run.record().results["best_exact_match"]
    assert read_json(run.folder / "model.json")["lineage"]["changes"] == [
        {"step": paused_at, "action": "set", "values": {"learning_rate": 3e-5}},
        {"step": set_at, "action": "set", "values": {"learning_rate": 0.001, "halt_weight": 0}},
        {"step": stopped_at, "action": "stop", "values": {}},
    ]
    assert run.was_steered
    with pytest.raises(TrainingError, match="finished"):
        Control(run.folder).pause()


def test_a_command_is_answered_inside_the_loop_over_events(sudoku, tmp_path):
    context, params = RunContext(tmp_path / "run", runner="local"), TrmParams(**ENDLESS)
    events = iter(Trainer().train(Trm, TokenPairs.validate(sudoku), context, params))
    next(event for event in events if event.type == "started")
    assert Control(context.run_dir, wait=0).set(weight_decay=0) is None  # Queued.
    next(event for event in events if isinstance(event, Step))
    with pytest.raises(SettingsError, match="log_interval"):
        Control(context.run_dir).set(log_interval=0.5)
    assert Control(context.run_dir).stop().accepted
    results = next(event for event in events if event.type == "finished").results
    assert [change["action"] for change in results["changes"]] == ["set", "stop"]
    events.close()
