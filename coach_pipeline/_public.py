"""The whole public library. Import these names from `coach_pipeline`."""

from coach_pipeline.contract.detections import Detections
from coach_pipeline.contract.errors import (
    CoachError,
    DatasetError,
    InputError,
    ModelError,
    SettingsError,
    SetupError,
    TrainingError,
)
from coach_pipeline.contract.events import Epoch, Event, Finished, Step
from coach_pipeline.contract.owlvit import OwlVitParams
from coach_pipeline.datasets.roboflow import CocoRoboflow
from coach_pipeline.inference.request import ImagePrompt
from coach_pipeline.models.owlvit import OwlVit
from coach_pipeline.training.context import RunContext
from coach_pipeline.training.trainer import Trainer

__all__ = [
    "CoachError",
    "CocoRoboflow",
    "DatasetError",
    "Detections",
    "Epoch",
    "Event",
    "Finished",
    "ImagePrompt",
    "InputError",
    "ModelError",
    "OwlVit",
    "OwlVitParams",
    "RunContext",
    "SettingsError",
    "SetupError",
    "Step",
    "Trainer",
    "TrainingError",
]
