"""A recipe's trainer half, the session that it is given, and how a job's steps are run."""

import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from coach_pipeline.contract.events import (
    Artifact,
    Event,
    Finished,
    Listener,
    Notice,
    Progress,
    Started,
    Warned,
    ignore,
)
from coach_pipeline.contract.job import Job
from coach_runtime import files
from coach_runtime.errors import SetupError
from coach_runtime.storage import file_sha256
from coach_trainer.host import Lifeline
from coach_trainer.loop import Loop, TrainingTask, replicas
from coach_trainer.loop.weights import copy_weights, load_weights, write_weights

T = TypeVar("T")
_TOO_FEW_STEPS = 150


class BaseTrainer(ABC):
    """`Job.trainer` names a callable that builds one from a Session."""

    model: torch.nn.Module
    optional_weights: tuple[str, ...] = ()  # Prefixes of parts that a run to start from may lack.
    retired_weights: tuple[str, ...] = ()  # Prefixes of parts that only earlier releases stored.

    def start_from(self, weights: Path) -> None:
        """Take on an earlier run's tuned weights."""
        load_weights(self.model, weights, self.optional_weights)

    @abstractmethod
    def export(self) -> dict[str, Any]:
        """Write and announce the model's files. Return the recipe's own manifest fields."""


class RecipeTrainer(BaseTrainer, TrainingTask):
    """For a model that the loop trains."""


class FittedTrainer(BaseTrainer):
    """For a model that is fitted in one go, with no loop. It keeps what it learns in buffers."""

    @abstractmethod
    def fit(self) -> dict[str, Any]:
        """Fit the model, and return results to show."""

    def start_from(self, weights: Path) -> None:
        """Do nothing, since a fit does not depend on where it starts."""


@dataclass(frozen=True)
class Session:
    job: Job
    run: Path
    cache: Path
    base: Path | None
    host_root: Path  # The dataset's host paths are readable below this folder.
    device: torch.device
    emit: Listener
    lifeline: Lifeline

    def announce(self, *names: str) -> None:
        """Report finished files in the run folder. The host checks each against this hash."""
        for name in names:
            self.emit(Artifact(name=name, sha256=file_sha256(self.run / name)))

    def track(self, task: str, items: Sequence[T]) -> Iterator[T]:
        """Yield the items and report progress, at most a hundred times."""
        total = len(items)
        self.emit(Progress(task=task, done=0, total=total))
        for done, item in enumerate(items, start=1):
            yield item
            if done * 100 // total > (done - 1) * 100 // total:
                self.emit(Progress(task=task, done=done, total=total))


def run_job(
    job: Job,
    emit: Listener,
    lifeline: Lifeline,
    *,
    run: Path,
    cache: Path,
    base: Path | None,
    host_root: Path,
) -> None:
    device, device_name = confirm_device(job)
    replicas.join(device)
    if job.processes > 1:
        device_name = f"{job.processes} x {device_name}"
    emit = emit if replicas.is_leader() else ignore
    session = Session(job, run, cache, base, host_root, device, emit, lifeline)
    for step in job.steps:
        emit(Started(task=step, device=device.type, device_name=device_name))
        torch.manual_seed(job.params["seed"])
        recipe: RecipeTrainer | FittedTrainer = pkgutil.resolve_name(job.trainer)(session)
        results = _train(recipe, session) if step == "train" else _export(recipe, session)
        emit(Finished(task=step, results=results))


def confirm_device(job: Job) -> tuple[torch.device, str]:
    """Return the job's device and its name, once it has computed something."""
    if job.device == "cpu":
        return torch.device("cpu"), f"{torch.get_num_threads()} CPU threads"
    if not torch.cuda.is_available():
        raise SetupError(
            f"The job asks for CUDA, but PyTorch {torch.__version__} in the trainer sees no GPU. "
            "Run `coach doctor`, or set device: cpu."
        )
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    name = torch.cuda.get_device_name()
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        raise SetupError(
            f"PyTorch {torch.__version__} cannot compute on {name}: {error!s:.200} It has code for "
            f"{', '.join(torch.cuda.get_arch_list())}. Choose a free card of those with `gpus`."
        ) from error
    # Full precision outside autocast, so that PyTorch and ONNX Runtime can be compared.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda"), name


def _train(recipe: RecipeTrainer | FittedTrainer, session: Session) -> dict[str, Any]:
    job = session.job
    if job.initial_sha256:
        recipe.start_from(session.run / files.INITIAL_WEIGHTS)
    if isinstance(recipe, FittedTrainer):
        return _fit(recipe, session) if replicas.is_leader() else {}
    loop = Loop(
        recipe,
        session.run,
        emit=session.emit,
        data_id=job.dataset_fingerprint,
        interrupted=session.lifeline.is_cut,
    )
    with session.lifeline.unsaved_work():
        history = loop.train()
    if replicas.is_leader():
        session.announce(files.WEIGHTS, files.SAFETENSORS, files.CHECKPOINT)
    state = loop.snapshot()
    steps = state.step - loop.position.skipped_steps
    if loop.position.skipped_steps:
        session.emit(_time_limit_news(steps, state.total_steps))
    shown = ("step_seconds", "gpu_", "peak_", "capture")
    results = {
        **{f"best_{name}": value for name, value in history.best.metrics.items()},
        "best_epoch": history.best.epoch,
        "epochs": len(history.epochs),
        "steps": steps,
        "stop_reason": history.stop_reason,
        "final_loss": history.final_loss,
        f"{state.unit}_per_second": state.units_per_second,
        **{name: value for name, value in asdict(state).items() if name.startswith(shown)},
        "trained_parameters": sum(p.numel() for p in recipe.model.parameters() if p.requires_grad),
        "changes": loop.steering.changes,
    }
    return {name: value for name, value in results.items() if value is not None}


def _fit(recipe: FittedTrainer, session: Session) -> dict[str, Any]:
    results = recipe.fit()
    write_weights(session.run, copy_weights(recipe.model))
    session.announce(files.WEIGHTS, files.SAFETENSORS)
    return results


def _time_limit_news(steps: int, planned: int) -> Event:
    news = f"The time limit left room for {steps:,} of {planned:,} steps"
    if steps < min(_TOO_FEW_STEPS, planned / 2):
        return Warned(message=f"{news}, which may be too few to learn anything. Raise time_limit.")
    return Notice(message=f"{news}.")


def _export(recipe: BaseTrainer, session: Session) -> dict[str, Any]:
    if not session.job.untuned:
        load_weights(recipe.model, session.run / files.WEIGHTS, recipe.retired_weights)
    recipe.model.eval()
    return recipe.export()
