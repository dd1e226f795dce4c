"""First labels for new images, by a model, for a person to correct."""

import json
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coach_pipeline.contract import files
from coach_pipeline.contract.atomic import write_text
from coach_pipeline.contract.errors import InputError, SettingsError
from coach_pipeline.contract.events import Event, drain
from coach_pipeline.contract.hashes import json_sha256
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.datasets.index.listing import UNLABELLED_FOLDERS
from coach_pipeline.execution.context import cache_folder
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.pipeline import steps
from coach_pipeline.pipeline.baselines import UNTUNED_FOLDER
from coach_pipeline.pipeline.plan import make_plan
from coach_pipeline.pipeline.project import Project
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.recipes.detector import DetectorRecipe
from coach_pipeline.reporting.summary import Summary
from coach_pipeline.runtime.detector import DetectorModel
from coach_pipeline.runtime.model_folder import read_manifest
from coach_pipeline.runtime.request import ImagePrompt
from coach_pipeline.tasks.detection.outputs import MODEL_LABELLED, Predictions, find_images
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.labels import LabelledImages, Split

FILE_NAME = "prelabels.coco.json"


@dataclass(frozen=True)
class Prelabelled:
    path: Path
    images: int
    objects: int
    errors: list[str]


def unlabelled_folder(dataset: Path) -> Path | None:
    """If it has any images. It may lie below a folder that wraps the dataset."""
    for folder in (*dataset.glob("*/"), *dataset.glob("*/*/")):
        if folder.name.lower() in UNLABELLED_FOLDERS:
            with suppress(InputError):
                return folder if find_images([folder]) else None
    return None


class _NoExamples:
    """Stands in for a dataset, to export a model that has been trained on none."""

    fingerprint = "none"

    def files(self) -> Iterable[Path]:
        return ()

    def write(self, path: Path) -> None:
        empty = Split(category_ids=[1], samples=[])
        LabelledImages(classes=["object"], splits={"train": empty, "valid": empty}).write(path)

    def summary(self) -> Summary:
        return Summary()


def zero_shot_model(project: Project) -> Generator[Event, None, Path]:
    """The base weights as a model folder, in the cache."""
    recipe, params, context = _detector(project.recipe), project.params(), project.context
    native = {k: v for k, v in recipe.zero_shot_params.items() if k not in params.model_fields_set}
    params = params.model_copy(update={**native, "prompts": {}})
    plan = yield from make_plan(recipe, _NoExamples(), context, params)
    job = plan.job.model_copy(update={"initial_sha256": None})
    key = [job.recipe, job.base and job.base.sha256, job.image_digest, job.params.get("image_size")]
    place = Run(cache_folder(context) / UNTUNED_FOLDER / json_sha256(["zero-shot", key])[:16])
    exported = yield from steps.export_untuned(recipe, job, plan.dataset.write, place, context)
    lineage = steps.lineage_of(job, [])
    fields = {"recipe": recipe.name, "hashes": exported.artifacts, "parity": {}, "lineage": lineage}
    Manifest.model_validate(exported.results | fields).write(place.folder / files.MANIFEST)
    return place.folder


def _detector(recipe: object) -> DetectorRecipe:
    if not isinstance(recipe, DetectorRecipe):
        raise SettingsError("Only a detector can pre-label images. Set `model` to owlvit or sam3.")
    return recipe


def prelabel(
    model_dir: Path,
    images: Path,
    out: Path,
    *,
    prompts: dict[str, str] | None,
    min_confidence: float | None,
    device: str,
    report: Callable[[Event], None],
) -> Prelabelled:
    """`prompts` gives each class's prompt, in place of the trained classes."""
    manifest = read_manifest(model_dir := model_dir.resolve())
    recipe = _detector(find_recipe(manifest.recipe))
    model = DetectorModel(engine := recipe.engine(model_dir, device))
    if min_confidence is None and manifest.lineage.dataset_fingerprint == _NoExamples.fingerprint:
        min_confidence = recipe.zero_shot_threshold
    texts = tuple(prompts.values()) if prompts else None
    question = engine.pose(ImagePrompt("", texts, min_confidence=min_confidence))[1]
    threshold_of = dict(zip((c.name for c in question.classes), question.thresholds, strict=True))
    if prompts and len(prompts) != len(threshold_of):
        raise InputError("Two of the prompts mean the same to the model. Leave one out.")
    floor = min(threshold_of.values()) / 2  # Near misses count towards an image's uncertainty.
    requests = [ImagePrompt(path, texts, min_confidence=floor) for path in find_images([images])]
    predictions = Predictions(model, requests, report, root=images)
    labelled = [_label(name, found, threshold_of) for name, found in predictions]
    coco = _as_coco(labelled, list(threshold_of), list(prompts or threshold_of))
    source = f"{manifest.recipe}, {manifest.hashes[files.ONNX_DATA][:12]}"
    coco["info"] = {"description": f"{MODEL_LABELLED} Check every box.", "model": source}
    out.parent.mkdir(parents=True, exist_ok=True)
    write_text(out, json.dumps(coco))
    return Prelabelled(out, len(labelled), len(coco["annotations"]), predictions.errors)


def _label(name: str, found: Detections, threshold_of: dict[str, float]) -> dict[str, Any]:
    """Its uncertainty is about how many of its detections could have gone the other way."""
    objects, uncertainty = [], 0.0
    for label, result in zip(found.labels.tolist(), found.to_coco(), strict=True):
        threshold = threshold_of[label]
        uncertainty += max(1 - abs(result["score"] - threshold) / (threshold / 2 or 1), 0)
        if result["score"] >= threshold:
            objects.append((label, result["bbox"], result["score"]))
    width, height = found.image_size_wh
    size = {"width": width, "height": height}
    return {"file_name": name, **size, "uncertainty": round(uncertainty, 3), "objects": objects}


def _as_coco(
    images: list[dict[str, Any]], labels: Sequence[str], names: Sequence[str]
) -> dict[str, Any]:
    """As both CVAT and Label Studio take it: boxes alone, and every id a number from 1."""
    images.sort(key=lambda image: -image["uncertainty"])
    annotations: list[dict[str, Any]] = []
    for id_, image in enumerate(images, start=1):
        image["id"] = id_
        for label, box, score in image.pop("objects"):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": id_,
                    "category_id": labels.index(label) + 1,
                    "bbox": box,
                    "area": round(box[2] * box[3], 2),
                    "segmentation": [],
                    "iscrowd": 0,
                    "score": score,
                }
            )
    categories = [{"id": n, "name": name, "supercategory": ""} for n, name in enumerate(names, 1)]
    return {"licenses": [], "categories": categories, "images": images, "annotations": annotations}


def prelabel_project(
    project: Project,
    images: Path,
    report: Callable[[Event], None],
    *,
    prompts: Sequence[str] = (),
    model_dir: Path | None = None,
    min_confidence: float | None = None,
    out: Path | None = None,
) -> Prelabelled:
    """By the current model. Prompts go to the base, as coach.yaml's do if none is current."""
    out = out or project.home.folder / "prelabels" / project.name / FILE_NAME
    dataset, home = project.folder.resolve(), project.home.folder.resolve()
    # The nearer of the two that holds it, since either can lie within the other.
    if next((path for path in out.resolve().parents if path in (dataset, home)), None) == dataset:
        raise InputError(f"{out} is inside the dataset, which coach never changes. Choose another.")
    asked, current = {prompt: prompt for prompt in prompts}, project.registry.current
    if not (model_dir or asked):
        if current.exists():
            model_dir = current
        elif not (asked := getattr(project.params(), "prompts", {})):
            raise SettingsError(
                f"{project.name} has no promoted model. Train one, or say what to find, with "
                "--prompt or under `params: prompts:` in coach.yaml."
            )
    with ExitStack() as turn:
        drain(project.acquire_device(turn, "pre-labelling"), report)
        return prelabel(
            model_dir or drain(zero_shot_model(project), report),
            images,
            out,
            prompts=asked,
            min_confidence=min_confidence,
            device=project.settings.device,
            report=report,
        )
