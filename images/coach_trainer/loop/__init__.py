"""The training loop that every recipe uses. docs/loop.md shows it by itself."""

from coach_trainer.loop.task import EpochRecord, History, Snapshot, StepRecord, TrainingTask
from coach_trainer.loop.train import Callback, Loop

__all__ = ["Callback", "EpochRecord", "History", "Loop", "Snapshot", "StepRecord", "TrainingTask"]
