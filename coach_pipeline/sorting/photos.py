"""The photos that wait for an answer, which are read in the background."""

import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from coach_pipeline.contract.labels import Sample
from coach_pipeline.datasets.index.image_facts import ImageFacts, inspect_image
from coach_pipeline.datasets.index.listing import Stamp, stamp_of
from coach_pipeline.datasets.samples import camera_depth
from coach_runtime.errors import CoachError, InputError
from coach_runtime.images.decoding import FULL_DEPTH, IMAGE_SUFFIXES
from coach_runtime.models.devices import usable_cores
from coach_runtime.models.folder import log
from coach_runtime.verdicts.frames import Floats

MAX_WORKERS = 8
_NICENESS = 19  # So that the page stays quick while photos are read.


@dataclass(frozen=True)
class Photo:
    sample: Sample  # With no labels.
    look: str  # The perceptual hash.
    stamp: Stamp


def workers() -> int:
    return min(usable_cores(), MAX_WORKERS)


def be_nice() -> None:
    """Lower the calling thread's priority."""
    thread = threading.get_native_id()
    os.setpriority(os.PRIO_PROCESS, thread, max(os.getpriority(os.PRIO_PROCESS, thread), _NICENESS))


class Photos:
    """Reads files in the background, and offers them in the order that they were given."""

    def __init__(self, bit_depth: int | None) -> None:
        self.by_sha256: dict[str, Photo] = {}
        self.unreadable: dict[str, str] = {}  # Why, by the file's name.
        self.failure: str | None = None  # Why reading has stopped.
        self.files: dict[str, Path] = {}  # All that were given, by name.
        self.done = 0
        self._stated_depth = bit_depth
        self._peak = 0
        self._lock = threading.Lock()
        self._is_closed = False
        self._queue = ThreadPoolExecutor(1, initializer=be_nice)

    @property
    def is_whole(self) -> bool:
        """Whether every file has been read, and has its place in the order."""
        return self.done == len(self.files)

    def is_out_of_date(self) -> bool:
        """Tell whether a photo has been moved or written since it was read, or reading failed."""
        photos = list(self.by_sha256.values())
        has_changed = any(stamp_of(Path(one.sample.path)) != one.stamp for one in photos)
        return has_changed or bool(self.failure)

    def add(self, files: Mapping[str, Path], first: Collection[str] = ()) -> None:
        """Read the files that are new, or could not be read. A pile begins with those named."""
        with self._lock:
            retried = [name for name in files if self.unreadable.pop(name, None)]
            self.done -= len(retried)
            names = [name for name in files if name not in self.files] + retried
            self.files |= files
        if names:
            self._queue.submit(self._guarded, lambda: self._read_all(names, first))

    def find(self, sha256: str) -> Photo:
        if sha256 not in self.by_sha256:
            raise InputError("That photo has not been read yet. Wait, or load the page again.")
        return self.by_sha256[sha256]

    def order(self) -> list[str]:
        """Return the photos' SHA-256s, the most wanted first."""
        return list(self.by_sha256)

    def heat(self, sha256: str) -> Floats | None:
        """Return how unusual each cell of an even grid over the photo is, if that is known."""
        return None

    def learn(self, good: Sequence[str], faulty: Sequence[str]) -> None:
        """Take people's answers, the earliest first, as SHA-256s."""

    def close(self) -> None:
        self._is_closed = True
        self._queue.shutdown(wait=False, cancel_futures=True)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # Nobody waits for this thread, so the page must say it.
            if not isinstance(error, CoachError):
                log.exception("Reading the photos has failed.")
            self.failure = str(error) or type(error).__name__

    def _read_all(self, names: list[str], first: Collection[str]) -> None:
        for name in names:
            if self._is_closed:
                return
            self._keep(self._read(name))

    def _keep(self, photo: Photo | None) -> bool:
        """Count a file as done. Return whether it is a photo, and no copy of an earlier one."""
        with self._lock:
            self.done += 1
            return bool(photo and self.by_sha256.setdefault(photo.sample.sha256, photo) is photo)

    def _read(self, name: str) -> Photo | None:
        """Return the photo, or else note why it cannot be read."""
        path = self.files[name]
        if os.path.isdir(path):  # noqa: PTH112 (Path's own raises where it has no permission)
            self.unreadable[name] = "This folder cannot be listed. Check its permissions."
            return None
        facts = inspect_image(path, stamp_of(path), str(path), name)
        if not isinstance(facts, ImageFacts):
            _, self.unreadable[name] = facts
            return None
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            self.unreadable[name] = (
                "Its name does not end as an image's does. Rename it, as to .jpg."
            )
            return None
        size = facts.width, facts.height
        sample = Sample(name, name, str(path), facts.sha256, *size, (), self._bit_depth(facts))
        return Photo(sample, facts.look, facts.stamp)

    def _bit_depth(self, facts: ImageFacts) -> int | None:
        """Return a deep image's bits in use, going by the brightest photo so far."""
        if facts.peak is None:
            return None
        self._peak = max(self._peak, facts.peak)
        declared = facts.declared_bits
        found = declared if declared < FULL_DEPTH else camera_depth(self._peak)
        return min(self._stated_depth or found, declared)
