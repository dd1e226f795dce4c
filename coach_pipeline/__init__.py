"""coach turns a folder of images into a scored ONNX model.

The names below, and those of `coach_runtime`, are the public library. Each is imported on first
use, so that importing coach is quick. `__init__.pyi` has them for editors.
"""

from importlib import import_module

import coach_runtime

_PUBLIC = {
    "contract.events": "Controlled Epoch Event Finished Step",
    "contract.params": "BaseParams Params",
    "contract.recipes.compact": "CompactParams",
    "contract.recipes.owlvit": "OwlVitParams",
    "contract.recipes.patches": "PatchParams",
    "contract.recipes.sam3": "LoraPreset Sam3Params",
    "contract.recipes.trm": "TrmParams",
    "training.context": "RunContext",
    "training.control": "Control",
    "stages.trainer": "Trainer",
    "recipes.anomaly": "Anomaly",
    "recipes.base": "Inferable Recipe Trainable TrainerImage",
    "recipes.classifier": "Classifier",
    "recipes.compact": "Compact",
    "recipes.owlvit": "OwlVit",
    "recipes.sam3": "Sam3",
    "recipes.trm": "Trm",
    "reporting.summary": "Parity Summary",
    "tasks.base": "Dataset Task",
    "tasks.labelled_dataset": "ClassFolders CocoRoboflow GoodParts ImageDataset",
    "tasks.sequences.dataset": "TokenPairs",
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names.split()}
__all__ = sorted([*_MODULE_OF, *coach_runtime.__all__])


def __getattr__(name: str) -> object:
    if name in coach_runtime.__all__:
        return getattr(coach_runtime, name)
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'coach_pipeline' has no attribute {name!r}")
    return getattr(import_module(f"coach_pipeline.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
