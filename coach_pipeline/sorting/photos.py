"""The photos that wait for an answer, which are read in the background."""

import hashlib
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from coach_pipeline.contract.labels import Sample
from coach_pipeline.datasets.checks.duplicates import perceptual_hash
from coach_pipeline.datasets.index.image_facts import MAX_MEGABYTES
from coach_pipeline.datasets.index.listing import Stamp, stamp_of
from coach_pipeline.datasets.index.tree import read_plain_file
from coach_pipeline.datasets.samples import camera_depth
from coach_runtime.errors import CoachError, InputError
from coach_runtime.images.decoding import FULL_DEPTH, IMAGE_SUFFIXES, glance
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
        try:
            return self._describe(name, self.files[name])
        except OSError as error:
            self.unreadable[name] = f"It cannot be opened ({error.strerror}). Restore it."
        except UnicodeError:
            self.unreadable[name] = "Its name is not UTF-8 text. Rename it."
        except InputError as error:
            self.unreadable[name] = str(error)
        return None

    def _describe(self, name: str, path: Path) -> Photo:
        os.fspath(path).encode()
        if path.is_dir():
            raise InputError("This folder cannot be listed. Check its permissions.")
        stamp = stamp_of(path)
        if stamp[0] > MAX_MEGABYTES * 10**6:
            raise InputError(f"It is over the limit of {MAX_MEGABYTES} MB. Cut it up.")
        content = read_plain_file(path)
        size, small = glance(content, name)
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            raise InputError("Its name does not end as an image's does. Rename it, as to .jpg.")
        depth = None
        if small.peak is not None:
            self._peak = max(self._peak, small.peak)
            found = small.depth if small.depth < FULL_DEPTH else camera_depth(self._peak)
            depth = min(self._stated_depth or found, small.depth)
        sha256 = hashlib.sha256(content).hexdigest()
        sample = Sample(name, name, str(path), sha256, *size, (), depth)
        return Photo(sample, perceptual_hash(small.image), stamp)
