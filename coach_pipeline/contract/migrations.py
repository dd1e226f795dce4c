"""Opens the jobs and checkpoints of earlier releases."""

from collections.abc import Mapping
from typing import Any

from coach_pipeline.contract.params import BaseParams, Params

# What owlvit did before it had presets, and then with `preset: null`.
OWLVIT_WITHOUT_PRESET = {
    "views": 4,
    "lora_layers": 2,
    "refiner_crops": 0,
    "int8_features": False,
    "warm_epochs": None,
}
# Where a checkpoint has it, each of so many processes took `gradient_accumulation` batches a step.
_PROCESSES = "the number of processes"


def upgrade_job(job: dict[str, Any]) -> dict[str, Any]:
    """Return a job's fields as this release would write them for the same work."""
    recipe = job.get("recipe")
    params = job.get("params")
    base = job.get("base")
    if not isinstance(params, dict):
        return job  # It is damaged, which validation reports.
    job = dict(job)
    if isinstance(base, dict):
        job.setdefault("initial_sha256", base.get("initial_sha256"))
    if recipe in ("anomaly", "classifier"):
        of_loop = Params.model_fields.keys() - BaseParams.model_fields.keys()
        job["params"] = {name: value for name, value in params.items() if name not in of_loop}
        job["live"] = {}
        if recipe == "anomaly" and "crop" not in params:
            job["trainer"] = "coach_trainer.recipes.earlier_anomaly:PlainBankTrainer"
    elif recipe == "compact" and job.get("revision") is None and params.get("image_size"):
        job["size_is_longer_side"] = True
    elif recipe in ("owlvit", "sam3"):
        job["params"] = params | _replacements(params)
    return job


def comparable_work(work: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's parameters, less those whose values `upgrade_job` replaces."""
    replaced = _replacements(work)
    return {name: value for name, value in work.items() if name not in replaced}


def kept_work(work: Mapping[str, Any]) -> dict[str, Any]:
    """Return what an earlier release's checkpoint must hand on to the next."""
    return {name: value for name, value in work.items() if name == _PROCESSES}


def batches_per_step(work: Mapping[str, Any]) -> int:
    return int(work["gradient_accumulation"] * work.get(_PROCESSES, 1))


def _replacements(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return, for each value that is no longer a setting, one that gives the same result."""
    if params.get("preset", "") is None:
        return {"preset": "balanced"}  # A job states every value, so its preset decides nothing.
    if params.get("int8_features") and params.get("lora_preset") in ("standard", "full"):
        return {"int8_features": False}
    return {}
