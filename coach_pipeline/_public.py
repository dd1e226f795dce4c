"""The whole public library. Import these names from `coach_pipeline`."""

from coach_pipeline.contract.errors import (
    CoachError,
    DatasetError,
    InputError,
    ModelError,
    SettingsError,
    SetupError,
    TrainingError,
)
from coach_pipeline.contract.events import Controlled, Epoch, Event, Finished, Step
from coach_pipeline.contract.params import Params
from coach_pipeline.contract.recipes.owlvit import OwlVitParams
from coach_pipeline.contract.recipes.sam3 import LoraPreset, Sam3Params
from coach_pipeline.contract.recipes.trm import TrmParams
from coach_pipeline.execution.context import RunContext
from coach_pipeline.execution.control import Control
from coach_pipeline.execution.protocols import Dataset, Inferable, Trainable, TrainerImage
from coach_pipeline.pipeline.trainer import Trainer
from coach_pipeline.recipes.owlvit import OwlVit
from coach_pipeline.recipes.sam3 import Sam3
from coach_pipeline.recipes.trm import Trm
from coach_pipeline.reporting.summary import Parity, Summary
from coach_pipeline.runtime.request import ImagePrompt
from coach_pipeline.tasks.detection.dataset import ImageDataset
from coach_pipeline.tasks.sequences.dataset import TokenPairs
from coach_pipeline.vision.detections import Detections

CocoRoboflow = ImageDataset  # It reads every format under either name.

__all__ = [
    "CoachError",
    "CocoRoboflow",
    "Control",
    "Controlled",
    "Dataset",
    "DatasetError",
    "Detections",
    "Epoch",
    "Event",
    "Finished",
    "ImageDataset",
    "ImagePrompt",
    "Inferable",
    "InputError",
    "LoraPreset",
    "ModelError",
    "OwlVit",
    "OwlVitParams",
    "Params",
    "Parity",
    "RunContext",
    "Sam3",
    "Sam3Params",
    "SettingsError",
    "SetupError",
    "Step",
    "Summary",
    "TokenPairs",
    "Trainable",
    "Trainer",
    "TrainerImage",
    "TrainingError",
    "Trm",
    "TrmParams",
]
