"""A review batch: the images most worth labelling, with a model's first labels."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import ExifTags, Image

from coach_pipeline.contract.events import Notice, Progress
from coach_pipeline.datasets.checks import duplicates
from coach_pipeline.datasets.index.listing import find_images
from coach_pipeline.home.layout import Home
from coach_pipeline.labelling.marks import MarkReview
from coach_pipeline.labelling.selection import choose
from coach_pipeline.locks import holding
from coach_pipeline.outputs import MODEL_LABELLED, check_output_folder, remove_partial_copies
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.stages.prelabelling import marked_as_model_labelled, unlabelled_folder
from coach_pipeline.stages.project import Project
from coach_pipeline.tasks.detection.prelabels import Prelabelled, as_coco
from coach_pipeline.tasks.labelled_dataset import labels_of
from coach_pipeline.training.context import training_device
from coach_pipeline.training.device_queue import acquire_device, is_taken
from coach_runtime.errors import InputError, ModelError
from coach_runtime.images.decoding import decode
from coach_runtime.models.detector import DetectorModel
from coach_runtime.models.drift import DriftDetector, find_profile, make_profile, measure_all
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.inspectors import Inspector
from coach_runtime.station.log.history import kept_images
from coach_runtime.storage import atomically, file_sha256, json_sha256, write_json
from coach_runtime.stored import Stored
from coach_runtime.verdicts.profile import Measured

FILE_NAME = "batch.json"
ORIGINALS = ".originals"  # Of the images that were converted, under the same stems.
DEFAULT_COUNT, MAX_LINE_IMAGES = 30, 3000
_TOO_SLOW_FOR_A_CPU = "sam3"
_MAX_STEM, _HASH_IN_NAME = 100, 8
_IMAGES = "/data/local-files/?d=images/"  # With the batch as its document root.


class Batch(Stored):
    """`batch.json`."""

    description: str = MODEL_LABELLED
    model_version: int | None
    model_sha256: str
    chosen_from: int
    reasons: dict[str, str]  # Why each image was chosen, by its name, the most wanted first.


@dataclass(frozen=True)
class Review:
    folder: Path
    batch: Batch
    errors: list[str]


class NothingToReview(InputError):
    pass


def make_batch(
    project: Project, count: int, paths: Sequence[Path] = (), out: Path | None = None
) -> Review:
    """Choose from `paths`, or else from unlabeled/ and the line. Marked images come first."""
    project.explains_choice = False
    if out:
        check_output_folder(out, [project.folder, *paths])
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} is in the way. Remove it, or give --out another folder.")
    number = project.registry.current_number()
    if number is None:
        raise NothingToReview(f"{project.name} has no promoted model to choose with. Train one.")
    folder = project.registry.open(number)
    context = project.context
    recipe = find_recipe(folder.manifest.recipe)
    uses_gpu = _should_use_gpu(project, recipe)
    model = recipe.model_type.open(folder, context.device if uses_gpu else "cpu", gpus=context.gpus)
    if not isinstance(model, ImageModel):
        raise NothingToReview(f"A model of {recipe.name} takes no images, so there is no batch.")
    marked = [mark.image for mark in MarkReview(project.home, project.name).waiting()]
    errors = list[str]()
    new = _not_yet_labelled(project, [*marked, *(find_images(paths) or _default_pool(project))])
    purpose = f"a review batch for {project.name}"
    with acquire_device(context, purpose, project.emit) if uses_gpu else nullcontext():
        measured, looks = _measure(project, model, list(new), errors)
        if not measured:
            raise NothingToReview(
                f"{project.name} has no new images to review. Put some in its unlabeled/ folder, "
                f"name their folder, or run `coach serve`. {' '.join(errors[:1])}".strip()
            )
        detector = _detector(project, model)
        candidates = list(measured)
        rows = choose(
            detector.profile.neighbours,
            np.array([one.frame.embedding for one in measured.values()]),
            detector.doubt(list(measured.values())),
            duplicates.stack([looks[path] for path in candidates]),
            [row for row, path in enumerate(candidates) if path in marked],
            count,
        )
        for path in (candidates[row] for row, _ in rows if isinstance(model, DetectorModel)):
            if not _shows_as_it_is(path):
                new[path] = f"{Path(new[path]).stem}.png"
        batch = Batch(
            model_version=model.version,
            model_sha256=model.sha256,
            chosen_from=len(candidates),
            reasons={new[candidates[row]]: reason for row, reason in rows},
        )
        images = {new[candidates[row]]: candidates[row] for row, _ in rows}
        return Review(_write(project, model, batch, images, out), batch, errors)


def _should_use_gpu(project: Project, recipe: AnyRecipe) -> bool:
    """Choose the device so that a batch waits for no training, unless its model is too slow."""
    context = project.context
    if not training_device(context).gpus:
        return False
    if context.device == "cuda" or recipe.name == _TOO_SLOW_FOR_A_CPU or not is_taken(context):
        return True
    project.emit(Notice(message="The GPU is taken, so the batch is chosen on the CPU."))
    return False


def _numbers(home: Home, name: str) -> list[int]:
    """Return the numbers of the dataset's batches, the oldest first."""
    folders = home.batches(name).glob("*")
    return sorted(int(folder.name) for folder in folders if folder.name.isdecimal())


def find_done(home: Home, name: str) -> dict[int, bool]:
    """Tell for each batch, from the newest, whether all its images have been given labels."""
    samples = (sample for one in home.labels(name).in_use() for sample in one.samples)
    labelled = {sample.sha256[:_HASH_IN_NAME] for sample in samples}
    is_done = {}
    for number in reversed(_numbers(home, name)):
        if batch := Batch.read_or_none(home.batches(name) / str(number) / FILE_NAME):
            hashes = {Path(image).stem[-_HASH_IN_NAME:] for image in batch.reasons}
            is_done[number] = hashes <= labelled
    return is_done


def by_copy_name(originals: Iterable[Path]) -> dict[str, Path]:
    """Return the originals of converted images, by the names of their copies."""
    return {f"{path.stem}.png": path for path in originals}


def images_of(folder: Path) -> dict[str, Path]:
    """Return a batch's images by name, the most wanted first. A converted one is its original."""
    batch = Batch.read(folder / FILE_NAME, "Remove that batch, and run `coach review` again.")
    copies = {path.name: path for path in folder.glob("[!.]*/*")}
    paths = copies | by_copy_name(folder.glob(f"{ORIGINALS}/*"))
    return {name: paths[name] for name in batch.reasons if name in paths}


def unlabelled_images(project: Project) -> dict[str, Path]:
    """Return the images by their paths below unlabeled/."""
    folder = unlabelled_folder(project.folder)
    return {p.relative_to(folder).as_posix(): p for p in find_images([folder])} if folder else {}


def _default_pool(project: Project) -> list[Path]:
    logs = project.home.logs(project.name)
    kept = [image for log in logs for image in kept_images(log, project.name)]
    if len(kept) > MAX_LINE_IMAGES:
        message = f"Looking at the newest {MAX_LINE_IMAGES:,} of the line's {len(kept):,} images."
        project.emit(Notice(message=message))
    return [*unlabelled_images(project).values(), *kept[:MAX_LINE_IMAGES]]


def _not_yet_labelled(project: Project, paths: Sequence[Path]) -> dict[Path, str]:
    """Return the new images, each with a unique name, by which an export leads back to it."""
    if not paths:
        return {}
    splits = labels_of(project.dataset).splits.values()
    samples = [sample for split in splits for sample in split.samples]
    samples += [s for one in project.home.labels(project.name).in_use() for s in one.samples]
    seen = {sample.sha256 for sample in samples}
    names = {}
    for path in paths:
        sha256 = file_sha256(path) if path.is_file() else json_sha256(ascii(path))
        if sha256 not in seen:
            seen.add(sha256)
            stem = "".join(c if c.isascii() and c.isalnum() else "_" for c in path.stem[:_MAX_STEM])
            names[path] = f"{stem}-{sha256[:_HASH_IN_NAME]}{path.suffix.lower()}"
    return names


def _measure(
    project: Project, model: ImageModel, paths: Sequence[Path], errors: list[str]
) -> tuple[dict[Path, Measured], dict[Path, str]]:
    """Return the measures of the images that can be judged, and their perceptual hashes."""
    looks = {}

    def read(path: Path) -> Image.Image:
        image = model.reader.open(path)
        looks[path] = duplicates.perceptual_hash(image)
        return image

    measured = {}
    results = measure_all(model, (partial(read, path) for path in paths))
    for done, (path, result) in enumerate(zip(paths, results, strict=True), start=1):
        project.emit(Progress(task="Looking at the new images", done=done, total=len(paths)))
        if isinstance(result, InputError):
            errors.append(str(result))
        elif fault := model.operating_point.unjudgeable(result.frame):
            errors.append(f"{path}: {fault}")
        else:
            measured[path] = result
    return measured, looks


def _detector(project: Project, model: ImageModel) -> DriftDetector:
    try:
        return DriftDetector(model, find_profile(model))
    except ModelError:
        project.emit(Notice(message="The model has no profile, so the dataset stands in for it."))
        splits = labels_of(project.dataset).splits
        train = [model.reader.opener(sample) for sample in splits["train"].samples]
        valid = [model.reader.opener(sample) for sample in splits["valid"].samples]
        return DriftDetector(model, make_profile(model, train, valid))


def _write(
    project: Project, model: ImageModel, batch: Batch, images: dict[str, Path], out: Path | None
) -> Path:
    """Write the batch. One that the home has is left alone: someone may be at work on it."""
    below = project.home.batches(project.name)
    with holding(below / ".lock"):
        taken = _numbers(project.home, project.name)
        folders = [below / str(number) for number in (*taken, max(taken, default=0) + 1)]
        folder = next(
            (f for f in folders if Batch.read_or_none(f / FILE_NAME) == batch), folders[-1]
        )
        # Also in the home, so that `coach labels add` finds the images again.
        for target in (folder, *([out.resolve()] if out else [])):
            if not (target / FILE_NAME).exists():
                remove_partial_copies(target)
                with atomically(target) as written:
                    written.mkdir(parents=True)
                    _write_prelabels(model, images, written)
                    batch.write(written / FILE_NAME)
    return out or folder


def _write_prelabels(model: ImageModel, images: Mapping[str, Path], folder: Path) -> None:
    """Write the images with their pre-labels: as COCO, or sorted into class folders."""
    if isinstance(model, DetectorModel):
        (folder / "images").mkdir()
        for name, path in images.items():
            _copy_for_a_browser(model, path, folder / "images" / name)
        found = list(model.infer_batch(list(images.values())))
        coco = as_coco(list(map(Prelabelled, images, found)), model.classes, model.classes)
        coco = marked_as_model_labelled(coco, model.folder.manifest)
        write_json(folder / "prelabels.coco.json", coco)
        _write_tasks(coco, found[0].mask_rles is not None, folder)
        return
    assert isinstance(model, Inspector)
    good = model.description.good_classes
    for name in (*model.classes, *(["nok"] if model.classes == good else [])):
        (folder / _folder_name(name)).mkdir(exist_ok=True)  # An empty one too, to move images to.
    for name, path in images.items():
        result = model.infer(path)
        class_ = result.label or (good[0] if result.verdict == "ok" else "nok")
        shutil.copyfile(path, folder / _folder_name(class_) / name)


def _copy_for_a_browser(model: ImageModel, path: Path, copy: Path) -> None:
    """Copy an image. If a labelling tool would show it otherwise, save it as the model sees it."""
    if _shows_as_it_is(path):
        shutil.copyfile(path, copy)
        return
    model.reader.open(path).save(copy, "PNG", exif=b"")
    originals = copy.parents[1] / ORIGINALS
    originals.mkdir(exist_ok=True)
    shutil.copyfile(path, originals / f"{copy.stem}{path.suffix.lower()}")


def _shows_as_it_is(path: Path) -> bool:
    """Tell whether all tools show the model's pixels. Some give a turned image its stored size."""
    with Image.open(path) as image:
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        is_plain = image.format in ("JPEG", "PNG") and image.mode in ("L", "RGB")
    return is_plain and is_upright and decode(path).peak is None


def _folder_name(class_name: str) -> str:
    """Make a class's name safe for a folder, since `rename` can give it any."""
    return class_name.replace("/", "_").replace("\0", "_").lstrip(".") or "_"


def _write_tasks(coco: Mapping[str, Any], has_masks: bool, folder: Path) -> None:
    """Write Label Studio's own tasks. Its COCO converter would give each mask a box as well."""
    names = {category["id"]: category["name"] for category in coco["categories"]}
    tool = "PolygonLabels" if has_masks else "RectangleLabels"
    kind = tool.lower()
    tasks = []
    for image in coco["images"]:
        size = image["width"], image["height"]
        regions = [
            {
                "id": str(one["id"]),
                "type": kind,
                "from_name": "label",
                "to_name": "image",
                "original_width": size[0],
                "original_height": size[1],
                "score": one["score"],
                "value": _shape(one, size, has_masks) | {kind: [names[one["category_id"]]]},
            }
            for one in coco["annotations"]
            if one["image_id"] == image["id"]
        ]
        prediction = {"model_version": f"coach {coco['info']['model']}", "result": regions}
        tasks.append({"data": {"image": _IMAGES + image["file_name"]}, "predictions": [prediction]})
    write_json(folder / "label-studio.json", tasks)
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image")
    labels = ElementTree.SubElement(view, tool, name="label", toName="image")
    for name in names.values():
        ElementTree.SubElement(labels, "Label", value=name)
    ElementTree.ElementTree(view).write(folder / "label-studio.xml", encoding="utf-8")


def _shape(
    annotation: Mapping[str, Any], size: tuple[int, int], as_polygon: bool
) -> dict[str, Any]:
    """Return a region in percent of the image. A mask gives only its largest piece."""

    def percent(values: list[float]) -> list[float]:
        return [round(100 * value / size[n % 2], 4) for n, value in enumerate(values)]

    x, y, width, height = percent(annotation["bbox"])
    if not as_polygon:
        return {"x": x, "y": y, "width": width, "height": height, "rotation": 0}
    corners = [x, y, x + width, y, x + width, y + height, x, y + height]
    points = next(map(percent, annotation["segmentation"]), corners)
    return {"points": list(zip(points[::2], points[1::2], strict=True))}
