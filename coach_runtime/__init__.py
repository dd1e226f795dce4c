"""All that a line's PC runs: a model's folder, its verdicts, and the server.

Each name is imported on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from coach_runtime.errors import CoachError as CoachError
    from coach_runtime.errors import DatasetError as DatasetError
    from coach_runtime.errors import InputError as InputError
    from coach_runtime.errors import ModelError as ModelError
    from coach_runtime.errors import SettingsError as SettingsError
    from coach_runtime.errors import SetupError as SetupError
    from coach_runtime.errors import TrainingError as TrainingError
    from coach_runtime.images.detections import Detections as Detections
    from coach_runtime.models.loading import load_model as load_model
    from coach_runtime.models.model import Model as Model
    from coach_runtime.models.prompts import ImagePrompt as ImagePrompt
    from coach_runtime.verdicts.operating_point import OperatingPoint as OperatingPoint
    from coach_runtime.verdicts.operating_point import Prediction as Prediction
    from coach_runtime.verdicts.operating_point import decide as decide
    from coach_runtime.verdicts.results import Part as Part
    from coach_runtime.verdicts.results import Verdict as Verdict

_PUBLIC = {
    "errors": "CoachError DatasetError InputError ModelError SettingsError SetupError "
    "TrainingError",
    "images.detections": "Detections",
    "models.loading": "load_model",
    "models.model": "Model",
    "models.prompts": "ImagePrompt",
    "verdicts.operating_point": "OperatingPoint Prediction decide",
    "verdicts.results": "Part Verdict",
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'coach_runtime' has no attribute {name!r}")
    return getattr(import_module(f"coach_runtime.{_MODULE_OF[name]}"), name)
