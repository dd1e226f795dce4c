"""The training loop that every recipe uses. docs/loop.md shows it by itself."""

from coach_trainer.loop.callbacks import Callback
from coach_trainer.loop.records import EpochRecord, History, Snapshot, StepRecord
from coach_trainer.loop.task import TrainingTask
from coach_trainer.loop.train import Loop

Task = TrainingTask  # Its name in earlier releases.

__all__ = [
    "Callback",
    "EpochRecord",
    "History",
    "Loop",
    "Snapshot",
    "StepRecord",
    "Task",
    "TrainingTask",
]
