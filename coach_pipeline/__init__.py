"""coach turns a folder of images into a scored ONNX model.

The names below are the public library. Each is imported on first use, so that importing coach is
quick, and an exported model's folder needs only the runtime. `__init__.pyi` has them for editors.
"""

from importlib import import_module

_PUBLIC = {
    "contract.errors": "CoachError DatasetError InputError ModelError SettingsError SetupError "
    "TrainingError",
    "contract.events": "Controlled Epoch Event Finished Step",
    "contract.params": "BaseParams Params",
    "contract.recipes.compact": "CompactParams",
    "contract.recipes.owlvit": "OwlVitParams",
    "contract.recipes.patches": "PatchParams",
    "contract.recipes.sam3": "LoraPreset Sam3Params",
    "contract.recipes.trm": "TrmParams",
    "execution.context": "RunContext",
    "execution.control": "Control",
    "pipeline.trainer": "Trainer",
    "recipes.anomaly": "Anomaly",
    "recipes.base": "Recipe TrainerImage",
    "recipes.classifier": "Classifier",
    "recipes.compact": "Compact",
    "recipes.legacy": "Inferable Trainable",
    "recipes.owlvit": "OwlVit",
    "recipes.sam3": "Sam3",
    "recipes.trm": "Trm",
    "reporting.summary": "Parity Summary",
    "runtime.loading": "load_model",
    "runtime.model": "Model",
    "runtime.prompts": "ImagePrompt",
    "tasks.base": "Dataset Task",
    "tasks.detection.dataset": "CocoRoboflow ImageDataset",
    "tasks.inspection.dataset": "ClassFolders GoodParts",
    "tasks.sequences.dataset": "TokenPairs",
    "vision.detections": "Detections",
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'coach_pipeline' has no attribute {name!r}")
    return getattr(import_module(f"coach_pipeline.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
