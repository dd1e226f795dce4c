"""The real trainer, killed again and again."""

import itertools
import math
import multiprocessing
import random
import signal
import time
from pathlib import Path

import pytest

from coach_pipeline import (
    ImageDataset,
    OwlVit,
    OwlVitParams,
    RunContext,
    TokenPairs,
    Trm,
    TrmParams,
)
from coach_pipeline.contract.events import ignore
from coach_pipeline.stages.training import make_plan
from coach_trainer.host import Lifeline
from coach_trainer.job import run_job
from coach_trainer.loop.weights import read_saved
from tests.support.helpers import TINY_TRM

KILLS = 20

# Each trainer is a fresh process, but none spends seconds on importing these.
processes = multiprocessing.get_context("forkserver")
recipes = ["coach_trainer.recipes.trm.recipe", "coach_trainer.recipes.owlvit"]
processes.set_forkserver_preload([__name__, "torch._dynamo", *recipes])


def trainer(job, run, pipe, max_steps):
    steps = itertools.count(1)

    def emit(event):
        pipe.send(event)
        if event.type == "step" and next(steps) > max_steps:
            signal.pause()  # Or on a busy machine it might finish before the kill.

    base = job.base and Path(job.base.folder)
    run_job(job, emit, Lifeline(), run=run, cache=run / "cache", base=base, host_root=Path("/"))


def start(plan, run, max_steps=math.inf):
    run.mkdir(exist_ok=True)
    plan.dataset.write(run / "dataset.json")
    ours, theirs = processes.Pipe()
    arguments = plan.job, run, theirs, max_steps
    process = processes.Process(target=trainer, args=arguments, daemon=True)
    process.start()
    theirs.close()
    return process, iter(ours.recv, None)


def finish(plan, run):
    process, events = start(plan, run)
    first = next(event.step for event in events if event.type == "step")
    next(event for event in events if event.type == "finished")
    process.join()
    saved = [read_saved(run / name)["weights"] for name in ("checkpoint.pt", "model.pt")]
    return first, [{n: w.numpy().tobytes() for n, w in weights.items()} for weights in saved]


@pytest.mark.parametrize("name", ["trm", "owlvit"])
def test_twenty_kills_change_no_bit_of_the_weights(name, tmp_path, sudoku, scratches, small_owlvit):
    shared = {"log_interval": 1, "checkpoint_seconds": 0, "early_stop_patience": 0}
    context = RunContext(tmp_path, runner="local", device="cpu")
    if name == "trm":
        recipe, data = Trm, TokenPairs.validate(sudoku)
        params = TrmParams(**TINY_TRM, **shared, num_epochs=9)
    else:
        recipe, data = OwlVit, ImageDataset.validate(scratches)
        params = OwlVitParams(
            checkpoint=small_owlvit, image_size=64, **shared, num_epochs=8, batch_size=1
        )
    plan = make_plan(recipe, data, context, params, ignore)
    _, unbroken = finish(plan, tmp_path / "unbroken")

    chance = random.Random(0)
    for _ in range(KILLS):
        count = chance.randint(2, 3)
        process, events = start(plan, tmp_path / "killed", max_steps=count)
        steps = (event for event in events if event.type == "step")
        for _ in range(count):
            next(steps)
        time.sleep(chance.uniform(0, 0.02))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    first_step, weights = finish(plan, tmp_path / "killed")
    assert first_step > KILLS  # It went on, and did not start again.
    assert weights == unbroken
