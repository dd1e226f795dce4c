"""Reads job.json and does its steps."""

import pkgutil
from pathlib import Path
from typing import Any, Protocol

import torch

from coach_pipeline.contract import job as files
from coach_pipeline.contract.errors import SetupError
from coach_pipeline.contract.events import Finished, Started
from coach_pipeline.contract.job import Job
from coach_pipeline.contract.params import Params
from coach_trainer.lifeline import Lifeline
from coach_trainer.loop.task import Task
from coach_trainer.loop.train import Loop
from coach_trainer.loop.weights import load_weights
from coach_trainer.reporter import Reporter
from coach_trainer.session import Session


class Recipe(Task, Protocol):
    """A recipe's trainer half. `Job.trainer` names a callable that builds one from a Session."""

    @property
    def params(self) -> Params: ...

    def export(self) -> dict[str, Any]:
        """Write and announce the model's files. Returns the recipe's own manifest fields."""


def confirm_device(job: Job) -> tuple[torch.device, str]:
    if job.device == "cpu":
        return torch.device("cpu"), f"{torch.get_num_threads()} CPU threads"
    if not torch.cuda.is_available():
        raise SetupError(
            f"The job asks for CUDA, but PyTorch {torch.__version__} in the trainer sees no GPU. "
            "Run `coach doctor`, or set device: cpu."
        )
    # Full precision outside autocast, so that PyTorch and ONNX Runtime can be compared.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda"), torch.cuda.get_device_name()


def run_job(
    reporter: Reporter,
    lifeline: Lifeline,
    *,
    run: Path,
    cache: Path,
    base: Path | None,
    host_root: Path,
) -> None:
    job = Job.read(run / files.JOB)
    device, device_name = confirm_device(job)
    session = Session(job, run, cache, base, host_root, device, reporter.emit, lifeline)
    for step in job.steps:
        reporter.emit(Started(task=step, device=device.type, device_name=device_name))
        torch.manual_seed(job.params["seed"])
        recipe: Recipe = pkgutil.resolve_name(job.trainer)(session)
        if step == "train":
            if job.base and job.base.initial_sha256:
                load_weights(recipe.model, run / files.INITIAL_WEIGHTS)
            results = Loop(recipe, recipe.params, session).train()
        else:
            load_weights(recipe.model, run / files.WEIGHTS)
            recipe.model.eval()
            results = recipe.export()
        reporter.emit(Finished(task=step, results=results))
