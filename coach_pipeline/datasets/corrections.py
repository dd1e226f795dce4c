"""`labels/NAME/`: corrected labels and their images, kept beside a dataset that never changes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from coach_pipeline.contract.atomic import PARTIAL_SUFFIX, atomically, flush, remove
from coach_pipeline.contract.errors import DamagedFile, InputError
from coach_pipeline.contract.hashes import json_sha256
from coach_pipeline.contract.stored import Stored
from coach_pipeline.storage.accounts import user_name
from coach_pipeline.storage.locks import holding
from coach_pipeline.vision.labels import Sample


class Action(BaseModel):
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    user: str = Field(default_factory=user_name)


class LabelSet(Stored):
    """`N.json`: one import. Each image's labels replace any that it had before."""

    number: int = 0
    source: str
    classes: list[str]
    samples: list[Sample]  # In the file, a path is a name in images/.
    hashes: list[str]  # Perceptual, in base64, to find copies of held-out images by.
    added: Action = Field(default_factory=Action)
    withdrawn: Action | None = None

    def without(self, rows: Collection[int]) -> Self:
        kept = [row for row in range(len(self.samples)) if row not in rows]
        samples, hashes = [self.samples[n] for n in kept], [self.hashes[n] for n in kept]
        return self.model_copy(update={"samples": samples, "hashes": hashes})

    @property
    def content_key(self) -> str:
        def objects(sample: Sample) -> list[str]:
            named = (
                (self.classes[a.label], a.box_xywh, a.crowd, a.mask) for a in sample.annotations
            )
            return sorted(map(json_sha256, named))

        return json_sha256({sample.sha256: objects(sample) for sample in self.samples})


@dataclass(frozen=True)
class LabelStore:
    folder: Path

    def paths(self) -> list[Path]:
        """The oldest first."""
        found = (path for path in self.folder.glob("*.json") if path.stem.isdecimal())
        return sorted(found, key=lambda path: int(path.stem))

    def sets(self) -> list[LabelSet]:
        images, found = self.folder.resolve() / "images", []
        for path in self.paths():
            one = _read(path)
            one.samples = [replace(s, path=str(images / Path(s.path).name)) for s in one.samples]
            found.append(one)
        return found

    def in_use(self) -> tuple[LabelSet, ...]:
        return tuple(one for one in self.sets() if not one.withdrawn)

    def add(self, new: LabelSet) -> int:
        """All or nothing: the images are copied first, and one rename then makes the set."""
        with holding(self.folder / ".lock"):
            earlier, key = self.sets(), new.content_key
            for one in earlier:
                if not one.withdrawn and one.content_key == key:
                    raise InputError(
                        f"{new.source} was added before, as set {one.number}, on "
                        f"{one.added.time:%Y-%m-%d}. Nothing has changed."
                    )
            for abandoned in self.folder.rglob(f".*{PARTIAL_SUFFIX}"):
                remove(abandoned)
            number = max((one.number for one in earlier), default=0) + 1
            kept = {"number": number, "samples": self._copy(new.samples)}
            new.model_copy(update=kept).write(self.folder / f"{number}.json")
            flush(self.folder)
        return number

    def withdraw(self, number: int) -> None:
        """The set stays on disk, and is no longer trained on."""
        if not (path := self.folder / f"{number}.json").exists():
            raise InputError(f"{self.folder} has no set {number}. See `coach labels list`.")
        with holding(self.folder / ".lock"):
            if (one := _read(path)).withdrawn:
                raise InputError(f"Set {number} was withdrawn before. Nothing has changed.")
            one.withdrawn = Action()
            one.write(path)
            flush(self.folder)

    def _copy(self, samples: Sequence[Sample]) -> list[Sample]:
        (images := self.folder / "images").mkdir(exist_ok=True)
        names = [sample.sha256[:24] + Path(sample.path).suffix.lower() for sample in samples]
        for sample, name in zip(samples, names, strict=True):
            with atomically(images / name) as partial:
                partial.write_bytes(sample.read())
        flush(images)
        return [replace(sample, path=name) for sample, name in zip(samples, names, strict=True)]


def _read(path: Path) -> LabelSet:
    fix = "Restore it, or move it away and add that export again."
    one = LabelSet.read(path, fix)
    labels = (a.label for sample in one.samples for a in sample.annotations)
    if len(one.hashes) != len(one.samples) or not all(0 <= n < len(one.classes) for n in labels):
        raise DamagedFile(path, "its labels do not fit its images and classes", fix)
    return one
