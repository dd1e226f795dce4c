"""Writes a batch's images with their pre-labels: as COCO, or sorted into class folders."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from coach_pipeline.contract.json_files import write_json
from coach_pipeline.labelling.label_studio import write_tasks
from coach_pipeline.pipeline.prelabelling import marked_as_model_labelled
from coach_pipeline.runtime.detector import DetectorModel
from coach_pipeline.runtime.image_model import ImageModel
from coach_pipeline.runtime.inspectors import Inspector
from coach_pipeline.tasks.detection.prelabels import Prelabelled, as_coco

COCO_FILE = "prelabels.coco.json"


def write_prelabels(model: ImageModel, images: Mapping[str, Path], folder: Path) -> None:
    if isinstance(model, DetectorModel):
        (folder / "images").mkdir()
        copies = [shutil.copyfile(path, folder / "images" / name) for name, path in images.items()]
        found = list(model.infer_batch(copies))
        coco = as_coco(list(map(Prelabelled, images, found)), model.classes, model.classes)
        coco = marked_as_model_labelled(coco, model.sessions.folder.manifest)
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
