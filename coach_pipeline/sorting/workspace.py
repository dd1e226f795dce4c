"""One dataset on the page: its settings, its live model, and its collections of photos."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.corrections import is_labelled_by
from coach_pipeline.datasets.index.listing import Stamp, is_input, list_files
from coach_pipeline.datasets.index.tree import Tree
from coach_pipeline.datasets.layouts import find_layout
from coach_pipeline.datasets.pile import has_own_labels
from coach_pipeline.home.layout import Home
from coach_pipeline.labelling import batches
from coach_pipeline.labelling.links import BATCH
from coach_pipeline.labelling.marks import MarkReview
from coach_pipeline.sorting.backbone import Backbone
from coach_pipeline.sorting.kinds import Kinds
from coach_pipeline.sorting.photos import Photos
from coach_pipeline.sorting.pile import FIRST_PHOTOS, Pile
from coach_pipeline.stages.project import Project, unlabelled_folders
from coach_pipeline.tasks.labelled_dataset import GoodParts, LabelledDataset, SortedDataset
from coach_runtime.errors import InputError
from coach_runtime.models.detector import DetectorModel
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.inspectors import AnomalyModel, Inspector
from coach_runtime.models.loading import load_model

MAX_PHOTOS = 20_000
PHOTOS, MARKS = "photos", "marks"


@dataclass(frozen=True)
class Collection:
    key: str
    source: str  # Of the label sets that its answers make.
    photos: Photos


class Workspace:
    def __init__(
        self, home: Home, name: str, folder: Path, load_backbone: Callable[[], Backbone]
    ) -> None:
        """`folder` need not be in the home yet."""
        self.home = home
        self.name = name
        self.folder = folder
        self.store = home.labels(name)
        self.used_at = time.monotonic()
        self._load_backbone = load_backbone
        self._lock = threading.RLock()
        self._collections: dict[str, Collection] = {}
        self._model: ImageModel | None = None
        self.refresh()

    def refresh(self) -> None:
        """Read the settings again, and look for new photos."""
        with self._lock:
            self.project = Project(self.home, self.name, {}, self.folder)
            self.project.explains_choice = False
            stamps = self.project.settings.without_excluded(list_files(self.folder, ()))
            self.is_pile = self._is_pile(stamps)
            self._unlabelled = self._find_unlabelled(stamps)
            self.kinds = Kinds() if self.is_pile else self._own_kinds()
            for key in list(self._collections):
                self._update(key)

    def titles(self) -> dict[str, str]:
        """Return the collections that there are, by their keys, the most pressing first."""
        titles = {}
        if MARKS in self._collections or self.marks().waiting():
            titles[MARKS] = "Operators' marks"
        is_done = batches.find_done(self.home, self.name)
        titles |= {f"{BATCH}{n}": f"Review batch {n}" for n in is_done if not is_done[n]}
        if self._unlabelled:
            titles[PHOTOS] = "Photos" if self.is_pile else "Unlabelled photos"
        return titles | {f"{BATCH}{n}": f"Review batch {n}, done" for n in is_done if is_done[n]}

    def collection(self, key: str) -> Collection:
        """Return a collection. Its photos are read from its first use on."""
        with self._lock:
            if key == MARKS and key in self._collections:  # Operators go on marking.
                self._update(key)
            if key not in self._collections:
                self._collections[key] = self._open(key)
            return self._collections[key]

    def marks(self) -> MarkReview:
        return MarkReview(self.home, self.name)

    def live_model(self) -> ImageModel | None:
        """Return the current model, on the CPU, so that it takes nothing from a training run."""
        number = self.project.registry.current_number()
        with self._lock:
            if number is None:
                self._model = None
            elif not self._model or self._model.version != number:
                model = load_model(self.project.registry.path(number), "cpu")
                self._model = model if isinstance(model, ImageModel) else None
            return self._model

    def link(self) -> None:
        """Make the folder one of the home's datasets."""
        if self.name not in self.home.dataset_names():
            self.home.link(self.folder)

    def close(self) -> None:
        for one in self._collections.values():
            one.photos.close()

    def _open(self, key: str) -> Collection:
        if key != MARKS and key not in self.titles():
            raise InputError(f"{self.name} has nothing of that name to sort. Load the page again.")
        model = self.live_model()
        depth = self.project.settings.bit_depth or (model.reader.bit_depth if model else None)
        photos = Pile(depth, self._load_backbone) if key == PHOTOS else Photos(depth)
        by_people = (one for one in self.store.in_use() if one.labelled_by == "person")
        answered = {sample.file_name for one in by_people for sample in one.samples}
        photos.add(self._files_of(key), first=answered)
        return Collection(key, f"coach sort: {key}", photos)

    def _update(self, key: str) -> None:
        """Add a collection's new files. If that is not enough, have it read afresh."""
        photos = self._collections[key].photos
        files = self._files_of(key)
        has_small_bank = key == PHOTOS and len(photos.by_sha256) < FIRST_PHOTOS and photos.is_whole
        if photos.is_out_of_date() or (has_small_bank and files.keys() - photos.files.keys()):
            self._collections.pop(key).photos.close()
        else:
            photos.add(files)

    def _files_of(self, key: str) -> dict[str, Path]:
        if key == PHOTOS:
            return self._unlabelled
        if key == MARKS:
            return {mark.id + mark.image.suffix: mark.image for mark in self.marks().waiting()}
        return batches.images_of(self.home.batches(self.name) / key.removeprefix(BATCH))

    def _is_pile(self, stamps: dict[str, Stamp]) -> bool:
        """Tell whether the folder's photos have no labels but those from this page."""
        if is_labelled_by(self.store.in_use()):
            return True
        settings = self.project.settings
        own = settings.without_excluded(list_files(self.folder))
        if has_own_labels(Tree(self.folder, own, Problems()), settings):
            return False
        if self.project.registry.current_number() is not None:  # It has been trained on as it is.
            return False
        # Beside unlabeled/, other folders are classes. Without it, they are more likely days.
        return own.keys() == stamps.keys() or find_layout(self.folder, settings).kind == "unknown"

    def _find_unlabelled(self, stamps: dict[str, Stamp]) -> dict[str, Path]:
        folders = [self.folder] if self.is_pile else unlabelled_folders(self.folder)
        starts = tuple(f"{one.relative_to(self.folder)}/".removeprefix("./") for one in folders)
        names = [n for n in sorted(stamps) if n.startswith(starts) and is_input(self.folder, n)]
        if len(names) > MAX_PHOTOS:
            raise InputError(
                f"{self.folder} has {len(names):,} photos to sort, and the limit is "
                f"{MAX_PHOTOS:,}. Give a folder with some of them, or list others under `exclude`."
            )
        return {name: self.folder / name.removeprefix("/") for name in names}

    def _own_kinds(self) -> Kinds:
        """Return the live model's classes, or with none, the dataset's."""
        known: Any = self.live_model() or self.project.dataset
        if isinstance(known, Inspector):
            good = known.description.good_classes
            return Kinds.of_classes(known.classes, good, isinstance(known, AnomalyModel))
        if isinstance(known, SortedDataset):
            good = list(filter(self.project.settings.is_good, known.classes))
            return Kinds.of_classes(known.classes, good, isinstance(known, GoodParts))
        if not isinstance(known, DetectorModel | LabelledDataset):
            raise InputError(f"{self.name} is no dataset of images, so there is nothing to sort.")
        return Kinds.of_objects(known.classes)
