"""Joins a COCO file's annotations to its images, which are each decoded and hashed."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from pathlib import Path, PurePosixPath

from coach_pipeline.contract.errors import InputError
from coach_pipeline.contract.images import IMAGE_SUFFIXES, open_image
from coach_pipeline.contract.labels import Annotation, Sample
from coach_pipeline.datasets.coco import CocoAnnotation, CocoFile, CocoImage, id_key
from coach_pipeline.datasets.problems import Problem, Problems
from coach_pipeline.datasets.segmentation import read_mask
from coach_pipeline.machine import usable_cores


def read_samples(
    coco: CocoFile, classes: Sequence[str], path: Path, problems: Problems
) -> list[Sample]:
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        images = list(pool.map(lambda image: _read_image(image, path), coco.images))
    problems.extend(image for image in images if isinstance(image, Problem))

    label_of = {id_key(c.id): classes.index(c.name) for c in coco.categories if c.name in classes}
    by_image: defaultdict[str, list[CocoAnnotation]] = defaultdict(list)
    for annotation in coco.annotations:
        by_image[id_key(annotation.image_id)].append(annotation)

    samples = []
    flaws: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for image in images:
        if isinstance(image, Problem):
            continue
        annotations = []
        for given in by_image[id_key(image.id)]:
            mask = None
            if given.segmentation:
                try:
                    mask = read_mask(given.segmentation, image.width, image.height)
                except ValueError as error:
                    flaw = f"keep their box and lose their mask, as {error}"
                    flaws["bad-mask", flaw].append(image.file_name)
            if box_flaw := _box_flaw(given.bbox, image):
                flaws[box_flaw].append(image.file_name)
            label = label_of[id_key(given.category_id)]
            annotations.append(Annotation(label, given.bbox, bool(given.iscrowd), mask))
        samples.append(replace(image, annotations=tuple(annotations)))

    for (code, flaw), names in flaws.items():
        message = f"{len(names)} object(s) {flaw}. Check their labels; the first is in {names[0]}."
        problems.warn(code, path, message)
    _warn_of_unlisted(coco, path, problems)
    return samples


def _box_flaw(box_xywh: Sequence[float], image: Sample) -> tuple[str, str] | None:
    left, top, width, height = box_xywh
    right, bottom = left + width, top + height
    if min(right, image.width) <= max(left, 0) or min(bottom, image.height) <= max(top, 0):
        return "empty-box", "cover none of their image and are left out of training"
    if min(left, top, image.width - right, image.height - bottom) < -1:
        return "box-outside-image", "reach outside their image and are clipped for training"
    return None


def _relative_path(image: CocoImage) -> PurePosixPath:
    return PurePosixPath(image.file_name.replace("\\", "/"))


def _read_image(image: CocoImage, annotations: Path) -> Sample | Problem:
    relative = _relative_path(image)
    if relative.is_absolute() or ".." in relative.parts or "\0" in image.file_name:
        message = (
            f"The image {image.file_name!r} is outside this folder. Move it in and mend its name."
        )
        return Problem("error", "image-outside-dataset", message, str(annotations))
    path = annotations.parent / relative
    try:
        real = path.resolve(strict=True)
        if not real.is_file():
            raise FileNotFoundError(None, "it is not a file")
        status = real.stat()
        sha256, size = _inspect(real, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except (OSError, RuntimeError) as error:
        message = (
            f"{annotations.name} lists this image, but it cannot be opened "
            f"({getattr(error, 'strerror', error)}). Restore it or remove its entry."
        )
        return Problem("error", "missing-image", message, str(path))
    except InputError as error:
        return Problem("error", "corrupt-image", str(error), str(real))
    if (image.width or size[0], image.height or size[1]) != size:
        message = (
            f"Upright, it is {size[0]} x {size[1]}, but it was labelled as {image.width} x "
            f"{image.height}, so its boxes would be misplaced. Export the dataset again, with "
            "auto-orient on."
        )
        return Problem("error", "size-mismatch", message, str(path))
    return Sample(image.id, image.file_name, str(real), sha256, *size, annotations=())


@lru_cache(maxsize=200_000)
def _inspect(path: Path, _version: tuple[int, ...]) -> tuple[str, tuple[int, int]]:
    """Remembered, because one job reads its dataset twice: to check it and to train on it."""
    content = path.read_bytes()
    return hashlib.sha256(content).hexdigest(), open_image(content, str(path)).size


def _warn_of_unlisted(coco: CocoFile, path: Path, problems: Problems) -> None:
    listed = {str(_relative_path(image)) for image in coco.images}
    unlisted = sorted(
        file.name
        for file in path.parent.iterdir()
        if file.suffix.lower() in IMAGE_SUFFIXES and file.name not in listed and file.name[0] != "."
    )
    if unlisted:
        problems.warn(
            "unlisted-images",
            path,
            f"{len(unlisted)} image(s) in this folder are not listed and will not be used, such as "
            f"{unlisted[0]!r}. List them, with no annotations if they are background.",
        )
