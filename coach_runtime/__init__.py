"""All that a line's PC runs: a model's folder, its verdicts, and the server.

Each name is imported on first use, so that the command line starts quickly. `__init__.pyi` has
them for editors.
"""

from importlib import import_module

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
