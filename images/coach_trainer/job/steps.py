"""Does a job's steps."""

import os
import pkgutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from coach_pipeline.contract.events import Event, Finished, Notice, Started, Warned
from coach_pipeline.contract.job import Job
from coach_runtime import files
from coach_runtime.errors import SetupError
from coach_trainer.host.lifeline import Lifeline
from coach_trainer.job.session import BaseTrainer, FittedTrainer, RecipeTrainer, Session
from coach_trainer.loop import Loop, replicas
from coach_trainer.loop.weights import copy_weights, load_weights, write_weights

_TOO_FEW_STEPS = 150


def confirm_device(job: Job) -> tuple[torch.device, str]:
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


def run_job(
    job: Job,
    emit: Callable[[Event], None],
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
    emit = replicas.from_leader_only(emit)
    session = Session(job, run, cache, base, host_root, device, emit, lifeline)
    for step in job.steps:
        emit(Started(task=step, device=device.type, device_name=device_name))
        torch.manual_seed(job.params["seed"])
        recipe: RecipeTrainer | FittedTrainer = pkgutil.resolve_name(job.trainer)(session)
        results = _train(recipe, session) if step == "train" else _export(recipe, session)
        emit(Finished(task=step, results=results))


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
        for name in (files.WEIGHTS, files.SAFETENSORS, files.CHECKPOINT):
            session.announce(name)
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
    for name in (files.WEIGHTS, files.SAFETENSORS):
        session.announce(name)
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
