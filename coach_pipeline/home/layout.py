"""The folders of a home."""

import fcntl
import glob
import hashlib
import os
import re
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from coach_pipeline.datasets.index.archives import is_archive, unpack
from coach_pipeline.datasets.label_sets import LabelStore
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.home.registry import Registry
from coach_pipeline.home.settings import (
    FILE_NAME,
    FIRST_FILE,
    FORMAT_VERSION,
    HomeSettings,
    Layer,
    confine,
    merge_settings,
    read_home,
    read_layer,
    require_known_version,
    without_named_files,
)
from coach_pipeline.locks import holding
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.recipes.catalogue import AUTO, find_recipe
from coach_pipeline.training.context import RunContext, weights_index
from coach_pipeline.training.run_folder import Run
from coach_runtime import files
from coach_runtime.errors import (
    CoachError,
    DamagedFile,
    DatasetError,
    SettingsError,
    SetupError,
    unknown_name,
)
from coach_runtime.locations import home_folder
from coach_runtime.station.log.history import has_judged_with, last_time
from coach_runtime.storage import write_text

LATEST = "latest"
# A name is a folder and a partition key. Dagster gives the last five a meaning of its own.
_UNUSABLE = re.compile(r"^\.|[/\\\x00-\x1f\x7f\ud800-\udfff]|[|,\[\]]|\.\.\.")


@dataclass(frozen=True)
class Home:
    folder: Path = field(default_factory=home_folder)

    def __post_init__(self) -> None:
        require_known_version(self.folder)

    @property
    def dagster(self) -> Path:
        return self.folder / "dagster"

    @property
    def fleet(self) -> Path:
        return self.folder / "fleet"

    @property
    def datasets(self) -> Path:
        return self.folder / "datasets"

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    @property
    def weights(self) -> Path:
        return weights_index(RunContext(self.folder, cache_dir=self.cache))

    @property
    def unpacked(self) -> Path:
        return self.folder / "unpacked"

    @property
    def shift_reports(self) -> Path:
        return self.folder / "shift-reports"

    def runs(self, name: str) -> Path:
        return self.folder / "runs" / _usable(name)

    def state(self, name: str) -> Path:
        return self.folder / "state" / "datasets" / _usable(name)

    def registry(self, name: str) -> Registry:
        return Registry(self.folder / "models" / _usable(name))

    def registries(self) -> list[Registry]:
        return [Registry(folder) for folder in sorted(self.folder.glob("models/[!.]*/"))]

    def labels(self, name: str) -> LabelStore:
        return LabelStore(self.folder / "labels" / _usable(name))

    def inspections(self, name: str) -> Path:
        return self.folder / "inspections" / _usable(name)

    def logs(self, name: str) -> list[Path]:
        """Return the folders of the dataset's own log and of stations', the last used first."""
        own = self.inspections(name)
        found = [own]
        for log in own.parent.glob("*"):
            if log == own or (self.folder / "models" / log.name).exists():  # A dataset's own.
                continue
            with suppress(CoachError):  # A log that cannot be read must not stop every dataset.
                found += [log] if has_judged_with(log, name) else []
        return sorted(found, key=last_time, reverse=True) if found[1:] else found

    def batches(self, name: str) -> Path:
        return self.folder / "review" / _usable(name)

    def with_history(self, name: str, options: ReadOptions) -> ReadOptions:
        """Add the dataset's corrections, and the ids that its classes have had."""
        corrections = self.labels(name).in_use()
        ids = self.registry(name).class_ids()
        return replace(options, corrections=corrections, known_ids=ids)

    def use_lock(self, name: str) -> Path:
        return self.state(name) / "in-use.lock"

    def using(self, name: str) -> AbstractContextManager[None]:
        """Keep `coach clean` away from the dataset's runs, within the block."""
        return holding(self.use_lock(name), fcntl.LOCK_SH)

    def setting_up(self) -> AbstractContextManager[None]:
        """Hold the lock for what two first commands must not do at once."""
        return holding(self.folder / "state" / "setup.lock")

    def layer(self) -> Layer:
        return read_home(self.folder)[0]

    def layers(self, dataset: Path) -> list[Layer]:
        """Return the home's settings, then those that the dataset's folder may add."""
        own = self.layer()
        return [
            own,
            confine(without_named_files(read_layer(dataset), dataset), merge_settings([own])),
        ]

    def settings(self) -> HomeSettings:
        return read_home(self.folder)[1]

    def recipe(self, model: str | None) -> AnyRecipe:
        """Return the recipe that is named, or else the one that coach.yaml chooses."""
        return find_recipe(model or merge_settings([self.layer()]).model)

    def all_runs(self, name: str | None = None) -> list[Run]:
        """Return the runs of one dataset or of all, the oldest first."""
        folders = [self.runs(name)] if name else (self.folder / "runs").glob("*")
        jobs = [job for folder in folders for job in folder.resolve().glob(f"[!.]*/{files.JOB}")]
        return [Run(job.parent) for job in sorted(jobs, key=lambda job: job.parent.name)]

    def latest(self, name: str) -> str | None:
        """Return the id of the run that training last ended with."""
        path = self.runs(name) / LATEST
        if not path.is_file():
            return None
        run_id = path.read_text(errors="replace").strip()
        if all(run.folder.name != run_id for run in self.all_runs(name)):
            raise DamagedFile(path, "it names no run", "Name the run, or train again.")
        return run_id

    def last_started(self, name: str) -> Run | None:
        jobs = self.runs(name).resolve().glob(f"[!.]*/{files.JOB}")
        last = max(jobs, key=lambda job: (job.stat().st_mtime, job), default=None)
        return Run(last.parent) if last else None

    def find_run(self, words: str) -> Run:
        """Find a run by its folder or id. A dataset's name or folder means its last run."""
        path = Path(words)
        runs = self.folder / "runs"
        by_id = [folder / path.name for folder in runs.glob("*")]
        for folder in (path, runs / path, *by_id):
            if (folder / files.JOB).is_file():
                return Run(folder.resolve())
        for name in (self.linked_as(path) or "", words):
            run = self.last_started(name) if is_usable_name(name) else None
            if run:
                return run
        raise SettingsError(
            f"There is no run {words!r} in {runs}. Give a run's folder or id, or a dataset's name."
        )

    def create(self, model: str | None = None) -> str | None:
        """Make what is missing. On first use, return a sentence that names the settings' file."""
        path = self.folder / FILE_NAME
        try:
            self.datasets.mkdir(parents=True, exist_ok=True)
            if path.exists():
                return None
            write_text(path, FIRST_FILE.format(version=FORMAT_VERSION, model=model or AUTO))
        except OSError as error:
            raise SetupError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another COACH_HOME."
            ) from error
        return f"Wrote {path}, with the model {model or AUTO}."

    def dataset_names(self) -> list[str]:
        return list(filter(is_usable_name, self._names()))

    def naming_faults(self) -> list[str]:
        """Say why some of the folders in datasets/ are not datasets."""
        unusable = [name for name in self._names() if not is_usable_name(name)]
        return [_naming_fault(name) for name in unusable if not name.startswith(".")]

    def unread_files(self) -> list[str]:
        """Say why each other file in datasets/ is not a dataset."""
        paths = sorted(self.datasets.glob("[!.]*"))
        return [
            f"{path.name} is not read: a dataset is a folder or a .zip file. Unpack it."
            for path in paths
            if path.is_file() and not is_archive(path)
        ]

    def find_name(self, words: str) -> str:
        """Return a dataset's name, given that or the folder that it links to."""
        names = self.dataset_names()
        name = words if words in names else self.linked_as(Path(words))
        if name:
            return name
        if not names:
            raise DatasetError(f"{self.datasets} has no dataset {words!r}. Train it first.")
        raise DatasetError(unknown_name("dataset", words, names))

    def linked_as(self, folder: Path) -> str | None:
        real = folder.resolve()
        return next((n for n in self.dataset_names() if self.source(n).resolve() == real), None)

    def source(self, name: str) -> Path:
        """Return the dataset's folder, or else its zip file."""
        folder = self.datasets / _usable(name)
        if folder.is_dir():
            return folder
        for archive in filter(is_archive, self.datasets.glob(f"{glob.escape(name)}.???")):
            return archive
        if folder.is_symlink():
            raise DatasetError(
                f"{folder} is a link to {folder.readlink()}, which this machine does not have. "
                "Mount it here too, or put the dataset itself in the home."
            )
        raise DatasetError(f"There is no folder {folder}. Put the dataset there.")

    def dataset(self, name: str) -> Path:
        """Return a folder to read. A zip file is unpacked, outside datasets/."""
        source = self.source(name)
        return source if source.is_dir() else unpack(source, self.unpacked / name)

    def link(self, folder: Path) -> str:
        """Make a folder or zip file one of the home's datasets, and return its name there."""
        with self.setting_up():
            name = self.name_for(folder)
            if name not in self._names():
                suffix = folder.suffix if is_archive(folder) else ""
                (self.datasets / f"{name}{suffix}").symlink_to(folder.resolve())
        return name

    def name_for(self, folder: Path) -> str:
        """Return the name that the folder has in the home, or would be given."""
        suffix = folder.suffix if is_archive(folder) else ""
        if not (suffix or folder.is_dir()):
            raise DatasetError(f"{folder} is not a folder. Give the dataset's folder.")
        real = folder.resolve()
        name = Path(os.path.abspath(folder)).name.removesuffix(suffix)  # noqa: PTH100
        name = _UNUSABLE.sub("_", name) or "dataset"
        # Two folders with one name must not share a history.
        for candidate in (name, f"{name}-{hashlib.sha256(bytes(real)).hexdigest()[:6]}"):
            link = self.datasets / f"{candidate}{suffix}"
            is_free = not os.path.lexists(link) and candidate not in self._names()
            if is_free or link.resolve() == real == self.source(candidate).resolve():
                return candidate
        raise DatasetError(f"{link} is in the way of {folder}. Remove or rename it.")

    def _names(self) -> list[str]:
        paths = list(self.datasets.iterdir()) if self.datasets.is_dir() else []
        folders = {path.name for path in paths if os.path.isdir(path)}  # noqa: PTH112
        return sorted(folders | {p.stem for p in paths if p.name not in folders and is_archive(p)})


def is_usable_name(name: str) -> bool:
    return bool(name) and not _UNUSABLE.search(name)


def _usable(name: str) -> str:
    if not is_usable_name(name):
        raise DatasetError(_naming_fault(name))
    return name


def _naming_fault(name: str) -> str:
    return (
        f"{name!r} cannot name a dataset. Rename its folder, with no leading dot, no `...` and "
        "none of / \\ | , [ ]."
    )
