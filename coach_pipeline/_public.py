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
from coach_pipeline.contract.events import Controlled, Epoch, Event, Finished, Step
from coach_pipeline.contract.owlvit import OwlVitParams
from coach_pipeline.contract.params import Params
from coach_pipeline.contract.sam3 import LoraPreset, Sam3Params
from coach_pipeline.contract.summary import Parity, Summary
from coach_pipeline.contract.trm import TrmParams
from coach_pipeline.datasets.image_dataset import ImageDataset
from coach_pipeline.datasets.token_pairs import TokenPairs
from coach_pipeline.inference.request import ImagePrompt
from coach_pipeline.models.owlvit import OwlVit
from coach_pipeline.models.sam3 import Sam3
from coach_pipeline.models.trm import Trm
from coach_pipeline.training.context import RunContext
from coach_pipeline.training.control import Control
from coach_pipeline.training.protocols import Dataset, Inferable, Trainable, TrainerImage
from coach_pipeline.training.trainer import Trainer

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
