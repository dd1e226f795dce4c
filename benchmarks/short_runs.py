"""Short trainings of a fixed number of steps, on one core each, so that several run at once."""

import json
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.figures import Workplace, read_json
from benchmarks.measure import coach
from coach_runtime.models.devices import usable_cores

In = TypeVar("In")
Out = TypeVar("Out")

NEU_CLASSES = ("crazing", "inclusion", "patches", "pitted_surface", "rolled-in_scale", "scratches")


def side_by_side(work: Callable[[In], Out], items: Iterable[In]) -> list[Out]:
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(work, items))


def compact_for(place: Workplace, views: int) -> list[str]:
    size = 8 if place.is_short else views // 2
    return ["model=compact", "preset=fast", "time_limit=0", "num_epochs=2", f"epoch_size={size}"]


@dataclass(frozen=True)
class ShortHome:
    folder: Path
    dataset: Path

    @property
    def current(self) -> Path:
        return self.folder / "models" / self.dataset.name / "current"

    def coach(self, *arguments: object) -> Any:
        return coach(*arguments, COACH_HOME=str(self.folder), OMP_NUM_THREADS="1")

    def train(self, step: str, *settings: str) -> dict[str, Any]:
        """Its model goes live whatever the gate says. A step that is done is not done again."""
        if not (kept := self.folder / f"{step}.json").exists():
            settings = (*settings, "processes=1", "compare=false", "promote=false")
            result = self.coach("train", self.dataset, *(f"--set={one}" for one in settings))
            self.coach("models", "promote", self.dataset.name, "--force")
            kept.write_text(json.dumps(result))
        return dict(read_json(kept))


def classes_in(image: Path) -> set[str]:
    """Of one of NEU-DET's images."""
    labels = image.with_suffix(".xml").read_text()
    return {name for name in NEU_CLASSES if f"<name>{name}<" in labels}


def neu_images(place: Workplace, split: str) -> list[Path]:
    images = sorted((place.dataset.parent / "neu-det" / split).glob("*.jpg"))
    return images[:: 9 if place.is_short else 1]


def link_images(folder: Path, images: Iterable[Path], with_labels: bool = True) -> Path:
    """The folder then holds these alone."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for image in images:
        for file in (image, image.with_suffix(".xml"))[: 1 + with_labels]:
            (folder / file.name).symlink_to(file)
    return folder


def without_class(place: Workplace, name: str) -> ShortHome:
    """A model of every second training image of NEU-DET that does not show that class."""
    dataset = place.folder / "withheld" / f"no-{name}"
    home = ShortHome(dataset.with_name(f"{dataset.name}-home"), dataset)
    if not home.current.exists():
        for split, step in (("train", 2), ("valid", 1)):
            images = neu_images(place, split)[::step]
            link_images(dataset / split, (one for one in images if name not in classes_in(one)))
    home.train("trained", *compact_for(place, 4000))
    return home
