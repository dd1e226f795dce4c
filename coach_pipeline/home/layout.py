"""The folders of a home."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from coach_pipeline.contract import job as files
from coach_pipeline.contract.errors import DatasetError, SettingsError, SetupError
from coach_pipeline.contract.files import write_text
from coach_pipeline.home import settings
from coach_pipeline.machine import home_folder
from coach_pipeline.models.catalogue import Recipe, default_recipe, find_recipe
from coach_pipeline.training.run import Run

# A name is a folder and a partition key. Dagster gives the last five a meaning of its own.
_UNUSABLE = re.compile(r"^\.|[/\\\x00-\x1f\x7f\ud800-\udfff]|[|,\[\]]|\.\.\.")


def is_usable_name(name: str) -> bool:
    return bool(name) and not _UNUSABLE.search(name)


@dataclass(frozen=True)
class Home:
    folder: Path = field(default_factory=home_folder)

    @property
    def datasets(self) -> Path:
        return self.folder / "datasets"

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    def runs(self, name: str) -> Path:
        return self.folder / "runs" / name

    def recipe(self, model: str | None, dataset: Path | None = None) -> Recipe:
        """The one named, or else the one that coach.yaml chooses."""
        folders = [] if model else filter(None, [self.folder, dataset])
        chosen = settings.merge_settings([settings.read_layer(folder) for folder in folders])
        return find_recipe(model or chosen.model)

    def last_started(self, name: str) -> Run | None:
        jobs = self.runs(name).resolve().glob(f"*/{files.JOB}")
        last = max(jobs, key=lambda job: (job.stat().st_mtime, job), default=None)
        return Run(last.parent) if last else None

    def find_run(self, words: str) -> Run:
        """From its folder or id. A dataset's name or folder means that dataset's last run."""
        path, runs = Path(words), self.folder / "runs"
        by_id = [folder / path.name for folder in runs.glob("*")]
        for folder in (path, runs / path, *by_id):
            if (folder / files.JOB).is_file():
                return Run(folder.resolve())
        linked = [n for n in self.dataset_names() if self.dataset(n).resolve() == path.resolve()]
        for name in (*linked, words):
            if is_usable_name(name) and (run := self.last_started(name)):
                return run
        raise SettingsError(
            f"There is no run {words!r} in {runs}. Give a run's folder or id, or a dataset's name."
        )

    def create(self) -> str | None:
        """Make what is missing. On first use, returns a sentence that says which model it chose."""
        path = self.folder / settings.FILE_NAME
        try:
            self.datasets.mkdir(parents=True, exist_ok=True)
            if path.exists():
                return None
            recipe, reason = default_recipe()
            write_text(path, settings.first_file(recipe.name, reason))
        except OSError as error:
            raise SetupError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another COACH_HOME."
            ) from error
        return f"Wrote {path} with the model {recipe.name}, because {reason}."

    def dataset_names(self) -> list[str]:
        folders = self.datasets.iterdir() if self.datasets.is_dir() else ()
        return sorted(f.name for f in folders if is_usable_name(f.name) and f.is_dir())

    def dataset(self, name: str) -> Path:
        if not is_usable_name(name):
            raise DatasetError(
                f"{name!r} cannot name a dataset. Rename its folder, with no leading dot, no `...` "
                "and none of / \\ | , [ ]."
            )
        if not (self.datasets / name).is_dir():
            raise DatasetError(f"There is no folder {self.datasets / name}. Put the dataset there.")
        return self.datasets / name

    def link(self, folder: Path) -> str:
        """Make a folder elsewhere one of the home's datasets, and return its name there."""
        if not folder.is_dir():
            raise DatasetError(f"{folder} is not a folder. Give the dataset's folder.")
        real = folder.resolve()
        name = _UNUSABLE.sub("_", Path(os.path.abspath(folder)).name) or "dataset"  # noqa: PTH100
        # Two folders with one name must not share a history.
        for candidate in (name, f"{name}-{hashlib.sha256(bytes(real)).hexdigest()[:6]}"):
            link = self.datasets / candidate
            if not os.path.lexists(link):
                link.symlink_to(real, target_is_directory=True)
            if link.resolve() == real:
                return candidate
        raise DatasetError(f"{link} is in the way of {folder}. Remove or rename it.")
