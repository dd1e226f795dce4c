"""What `coach clean` may remove. Datasets and the registry's versions are never among it."""

import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from coach_pipeline.contract.atomic import PARTIAL_SUFFIX, partial_path
from coach_pipeline.contract.errors import CoachError, Interrupted
from coach_pipeline.datasets.index.archives import is_archive
from coach_pipeline.execution import leftovers, podman
from coach_pipeline.execution.context import RunContext
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import read_layer

_ABANDONED_SECONDS = 24 * 3600


def find_removable(
    home: Home, keep: int, with_cache: bool, busy_datasets: Collection[str]
) -> list[Path]:
    """A dataset that Dagster is at work on is left alone: between steps, no lock protects it."""
    runs = home.all_runs()
    busy = {*busy_datasets, *(run.folder.parent.name for run in runs if run.is_at_work)}
    needed = {*_starting_points(home)}
    for name in {run.folder.parent.name for run in runs}:
        needed |= {*_worth_keeping(home, name, keep)}
    found = [r.folder for r in runs if r.folder.parent.name not in busy and r.folder not in needed]
    for name in {folder.name for folder in home.unpacked.glob("*")} - busy:
        found += _old_copies(home, name)
    if with_cache and not busy:
        found += home.cache.glob("*")
    for pattern in ("runs/*/", "models/*/", "models/*/versions/", "cache/*/", "unpacked/*/"):
        found += filter(_is_abandoned, home.folder.glob(f"{pattern}.*{PARTIAL_SUFFIX}"))
    return sorted(path for path in set(found) if path.parent not in found)


def _worth_keeping(home: Home, name: str, keep: int) -> Iterator[Path]:
    runs, registry = home.runs(name).resolve(), home.registry(name)
    yield from (run.folder for run in home.all_runs(name)[::-1][:keep])
    if latest := home.latest(name):
        yield runs / latest
    if number := registry.current_number():
        yield runs / registry.version(number).run


def _starting_points(home: Home) -> Iterator[Path]:
    """The runs that a coach.yaml names as its `checkpoint`."""
    for folder in (
        home.folder,
        *map(home.source, home.dataset_names()),
        *home.unpacked.glob("*/*"),
    ):
        with suppress(CoachError, AttributeError, TypeError):  # Then it starts no run, either.
            path = Path(read_layer(folder).values["params"].get("checkpoint")).expanduser()
            yield from (path.resolve(), path.resolve().parent)


def _old_copies(home: Home, name: str) -> list[Path]:
    in_use = None
    with suppress(CoachError):
        if is_archive(home.source(name)):
            in_use = home.dataset(name)
    return [folder for folder in (home.unpacked / name).glob("[!.]*") if folder != in_use]


def _is_abandoned(path: Path) -> bool:
    return time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS


def size_of(path: Path) -> int:
    inside = (Path(top, name) for top, _, names in os.walk(path) for name in names)
    return sum(file.lstat().st_size for file in (path, *(() if path.is_symlink() else inside)))


def remove_containers(home: Home) -> int:
    here = RunContext(home.folder, cache_dir=home.cache)
    return leftovers.remove_leftovers(here) if podman.is_installed() else 0


def remove(path: Path) -> bool:
    """False if a run has taken it since it was found. It goes at once, never bit by bit."""
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return True
    try:
        with Run(path).locked():
            doomed = path.rename(partial_path(path))
    except Interrupted:
        return False
    shutil.rmtree(doomed)
    return True
