"""Runs the trainer's code inside the test's own process."""

import torch

from coach_pipeline import ImageDataset, TokenPairs
from coach_pipeline.contract.job import BaseWeights, Job
from coach_trainer.host import Lifeline
from coach_trainer.job import Session


def make_session(run, params, *, base=None, dataset=None, device="cpu", emit=lambda event: None):
    run.mkdir(exist_ok=True)
    if dataset:
        kind = TokenPairs if (dataset / "train.jsonl").exists() else ImageDataset
        kind.validate(dataset).write(run / "dataset.json")
    job = Job(
        recipe="test",
        trainer="",
        steps=["train"],
        params=params.model_dump(mode="json"),
        device=device,
        device_reason="",
        runner="local",
        image_digest="",
        base=base and BaseWeights(source=str(base), sha256=str(base)),
        dataset_fingerprint="",
        dataset_folders=[],
    )
    torch.manual_seed(params.seed)
    root, cache = run.parents[-1], run.parent / "cache"
    return Session(job, run, cache, base, root, torch.device(device), emit, Lifeline())
