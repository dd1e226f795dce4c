"""coach's loop, eager and captured, beside a bare PyTorch loop on the same steps.

Usage: python -m benchmarks.loop owlvit|trm DATASET. The three take turns, step by step, so that a
busy machine slows each alike. coach's steps include their events and the look for live commands.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import torch

from coach_pipeline import RunContext
from coach_pipeline.contract.events import ignore
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.stages.training import make_plan
from coach_runtime import files
from coach_trainer.host import Lifeline, report
from coach_trainer.job import Session
from coach_trainer.loop import Loop, TrainingTask
from coach_trainer.precision import autocast, low_precision

WARM_UP_STEPS, MAX_STEPS = 10, 120


def open_session(model: str, dataset: Path, scratch: Path) -> Session:
    recipe, context = find_recipe(model), RunContext(scratch, runner="local", cache_dir=scratch)
    params = recipe.params_type.of_job({"num_epochs": 1, "moving_average": None})
    plan = make_plan(
        recipe, recipe.task.read_dataset(dataset, ReadOptions()), context, params, ignore
    )
    plan.dataset.write(scratch / files.DATASET)
    job, emit = plan.job, partial(report, (scratch / files.EVENTS).open("w"))
    base = Path(str(job.base.folder)) if job.base else None
    device = torch.device(job.device)
    return Session(job, scratch, scratch, base, Path("/"), device, emit, Lifeline())


def build(session: Session) -> TrainingTask:
    torch.manual_seed(0)
    task: TrainingTask = resolve_name(session.job.trainer)(session)
    return task


def bare_loop(task: TrainingTask, steps: int) -> Callable[[], object]:
    params, weights = task.params, [p for p in task.model.train().parameters() if p.requires_grad]
    optimiser = torch.optim.AdamW(weights, params.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, params.learning_rate, steps, pct_start=0.05, cycle_momentum=False
    )
    order = np.random.default_rng([params.seed, 0]).permutation(len(task.example_names))
    batches = iter(torch.from_numpy(order).split(params.batch_size))
    dtype = low_precision(params, task.model)

    def step() -> float:
        with autocast(weights[0].device, dtype):
            loss = torch.stack(list(task.losses(next(batches).tolist(), 0).values())).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        return loss.item()

    return step


def seconds(step: Callable[[], object]) -> float:
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def main(model: str, dataset: Path, scratch: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "compiled")
    session = open_session(model, dataset, scratch)
    eager, captured = (Loop(build(session), scratch / n, emit=session.emit) for n in "ab")
    captured.recapture()
    loops = {
        "bare": bare_loop(build(session), eager.total_steps),
        "eager": eager.train_step,
        "captured": captured.train_step,
    }
    times: dict[str, list[float]] = {name: [] for name in loops}
    chance = np.random.default_rng(0)
    for _ in range(min(eager.total_steps, MAX_STEPS)):
        for name in chance.permutation(list(loops)):
            times[name].append(seconds(loops[name]))

    bare = np.array(times["bare"][WARM_UP_STEPS:])
    draws = chance.integers(len(bare), size=(2000, len(bare)))
    print(f"{model} on {session.device}, {len(bare)} steps after {WARM_UP_STEPS} to warm up")
    for name, taken in times.items():
        steady = np.array(taken[WARM_UP_STEPS:])
        low, high = np.percentile(steady[draws].sum(1) / bare[draws].sum(1), [2.5, 97.5])
        print(
            f"  {name:<8} mean {1000 * steady.mean():.1f} ms, median {1000 * np.median(steady):.1f}"
            f" ms, {steady.sum() / bare.sum():.3f} x bare (95%: {low:.3f} to {high:.3f}),"
            f" warm-up {sum(taken[:WARM_UP_STEPS]):.0f} s"
        )
    print(f"  capture's failure: {captured.snapshot().capture_failure}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(sys.argv[2]), Path(folder))
