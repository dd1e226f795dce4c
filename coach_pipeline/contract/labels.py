"""`dataset.json`: labelled images in the one form that training and evaluation read."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Self

from PIL import Image
from pydantic import BaseModel, Field, model_validator

from coach_runtime.errors import DatasetError
from coach_runtime.images.decoding import FULL_DEPTH, open_image
from coach_runtime.images.detections import Id
from coach_runtime.images.masks import Rle
from coach_runtime.storage import json_sha256, write_text
from coach_runtime.stored import Stored

COCO_MAX_DETECTIONS = 100
CORRECTED = "corrected/"  # How the id of an image with corrected labels starts.


@dataclass(frozen=True, slots=True)
class Annotation:
    label: int  # An index into the dataset's classes.
    # As labelled, in pixels of the upright image. Only training clips boxes and drops empty
    # ones, so that scores equal those of any COCO tool given the original file.
    box_xywh: tuple[float, float, float, float]
    crowd: bool = False
    mask: Rle | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    id: Id
    file_name: str
    path: str  # On the host, with links resolved.
    sha256: str
    width: int
    height: int
    annotations: tuple[Annotation, ...]
    bit_depth: int | None = None  # Of a deep image: the bits that are scaled to 8.

    @property
    def is_corrected(self) -> bool:
        """Whether a person gave it its labels after seeing a model's."""
        return str(self.id).startswith(CORRECTED)

    @property
    def pixels_key(self) -> str:
        """Equal for samples that `open` gives the same pixels for."""
        is_full_depth = self.bit_depth in (None, FULL_DEPTH)
        return self.sha256 if is_full_depth else f"{self.sha256}/{self.bit_depth}"

    def open(self, host_root: Path = Path("/")) -> Image.Image:
        return open_image(self.read(host_root), self.path, self.bit_depth)

    def read(self, host_root: Path = Path("/")) -> bytes:
        """Return the file, provided that it is still the one that the fingerprint covers."""
        try:
            content = (host_root / self.path.lstrip("/")).read_bytes()
        except OSError as error:
            raise DatasetError(
                f"Cannot read {self.path}: {error.strerror}. Restore it and train again."
            ) from error
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise DatasetError(f"{self.path} changed after the dataset was checked. Train again.")
        return content


class Split(BaseModel):
    category_ids: list[Id]  # This split's own id for each of the dataset's classes.
    samples: list[Sample]
    classes: list[str] = Field(default_factory=list, exclude=True)  # Stored once, for all splits.

    @property
    def detection_limit(self) -> int:
        """The most detections in an image that are scored: COCO's 100, or more for dense images."""
        return max([COCO_MAX_DETECTIONS, *(2 * len(sample.annotations) for sample in self.samples)])

    @property
    def bit_depth(self) -> int:
        return max(filter(None, (sample.bit_depth for sample in self.samples)), default=FULL_DEPTH)

    @property
    def usual_size(self) -> tuple[int, int]:
        """The median width and height."""
        return median_low(s.width for s in self.samples), median_low(s.height for s in self.samples)

    @property
    def has_masks(self) -> bool:
        return any(a.mask for sample in self.samples for a in sample.annotations)

    def fingerprint(self) -> str:
        """Hash the pixels' files and the labels, wherever they lie and whenever touched."""
        digest = hashlib.sha256(json_sha256([self.classes, self.category_ids]).encode())
        self.add_to(digest.update)
        return digest.hexdigest()

    def add_to(self, update: Callable[[bytes], None]) -> None:
        for s in self.samples:
            objects = [(a.label, a.box_xywh, a.crowd, a.mask) for a in s.annotations]
            update(json_sha256([s.id, s.file_name, s.pixels_key, objects]).encode())


class LabelledImages(Stored):
    classes: list[str]
    splits: dict[str, Split]

    @model_validator(mode="after")
    def _share_the_classes(self) -> Self:
        for split in self.splits.values():
            split.classes = self.classes
            labels = range(len(split.category_ids))
            used = (a.label for sample in split.samples for a in sample.annotations)
            if len(labels) != len(self.classes) or not all(label in labels for label in used):
                raise ValueError("its labels do not fit its classes")
        return self

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json())


class SortedSplit(Split):
    """Each image has one annotation: its class, and perhaps a mask of its defects."""

    good: list[str]  # The classes of good parts.

    def class_of(self, sample: Sample) -> str:
        return self.classes[sample.annotations[0].label]

    def is_faulty(self, sample: Sample) -> bool:
        return self.class_of(sample) not in self.good

    def fingerprint(self) -> str:
        return json_sha256([super().fingerprint(), self.good])


class SortedImages(LabelledImages):
    splits: dict[str, SortedSplit]  # type: ignore[assignment]
