"""Writes a batch's images with their pre-labels: as COCO, or sorted into class folders."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from coach_pipeline.labelling.label_studio import write_tasks
from coach_pipeline.stages.prelabelling import marked_as_model_labelled
from coach_pipeline.tasks.detection.prelabels import Prelabelled, as_coco
from coach_runtime.models.detector import DetectorModel
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.inspectors import Inspector
from coach_runtime.storage import write_json

COCO_FILE = "prelabels.coco.json"


def write_prelabels(model: ImageModel, images: Mapping[str, Path], folder: Path) -> None:
    if isinstance(model, DetectorModel):
        (folder / "images").mkdir()
        copies = [shutil.copyfile(path, folder / "images" / name) for name, path in images.items()]
        found = list(model.infer_batch(copies))
        coco = as_coco(list(map(Prelabelled, images, found)), model.classes, model.classes)
        coco = marked_as_model_labelled(coco, model.folder.manifest)
        write_json(folder / COCO_FILE, coco)
        write_tasks(coco, found[0].mask_rles is not None, folder)
        return
    assert isinstance(model, Inspector)
    good = model.description.good_classes
    for name in (*model.classes, *(["nok"] if model.classes == good else [])):
        (folder / _folder_name(name)).mkdir(exist_ok=True)  # An empty one too, to move images to.
    for name, path in images.items():
        result = model.infer(path)
        class_ = result.label or (good[0] if result.verdict == "ok" else "nok")
        shutil.copyfile(path, folder / _folder_name(class_) / name)


def _folder_name(class_name: str) -> str:
    """`rename` can give a class any name."""
    return class_name.replace("/", "_").replace("\0", "_").lstrip(".") or "_"
