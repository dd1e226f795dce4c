"""`coach clean`. It needs no free space, and never removes a dataset or a version."""

import errno
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from coach_pipeline.automation.disk_space import DiskSpace
from coach_pipeline.contract import files
from coach_pipeline.contract.atomic import PARTIAL_SUFFIX, partial_path, remove
from coach_pipeline.contract.errors import CoachError, ModelError, NewerFormat
from coach_pipeline.contract.json_files import read_versioned
from coach_pipeline.contract.manifest import FORMAT_VERSION
from coach_pipeline.datasets.index.archives import is_archive, read_small_files, unpacked_folder
from coach_pipeline.datasets.index.tree import read_plain_file
from coach_pipeline.execution import leftovers, podman
from coach_pipeline.execution.context import RunContext
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.home.layout import Home, is_usable_name
from coach_pipeline.home.settings import FILE_NAME, read_layer
from coach_pipeline.registry.versions import Registry
from coach_pipeline.runtime.model_folder import log
from coach_pipeline.storage.locks import holding_if_free
from coach_pipeline.storage.sharing import forget_unused

_ABANDONED_SECONDS = 24 * 3600
_FORMATS = dict.fromkeys((files.JOB, files.TRAINING, files.METRICS, files.GATE), 1)
_FORMATS[files.MANIFEST] = FORMAT_VERSION
_PLACES = ("runs/*/", "cache/", "cache/*/", "unpacked/*/", "state/webhook/")
_TRASH_SUFFIX = ".removed"  # Unlike a partial file, it is no other process's work in progress.


def clean(home: Home, keep: int, with_cache: bool, dry_run: bool) -> dict[Path, int]:
    """Each path that went, with its size. A dataset that is in use is left alone."""
    freed, space = dict[Path, int](), DiskSpace(home)

    def free(paths: Iterable[Path]) -> None:
        for path in sorted(paths):
            if freed.keys().isdisjoint([path, *path.parents]):
                freed[path] = space.free(path)
                if not dry_run:
                    _remove(path)

    free(_left_by_a_killed_clean(home))
    for folder in home.folder.glob("models/[!.]*/"):
        with Registry(folder).abandoned_copies(dry_run) as copies:
            free(copies)
    named, all_idle = _named_in_settings(home), True
    names = {
        path.name
        for place in ("runs", "unpacked", "state/datasets")
        for path in home.folder.glob(f"{place}/*")
    }
    for name in sorted(filter(is_usable_name, names)):
        with holding_if_free(home.use_lock(name)) as is_free:
            if is_free and not any(run.is_at_work for run in home.all_runs(name)):
                free(_old_runs(home, name, keep, named))
                free(_old_copies(home, name))
            else:
                all_idle = False
    if with_cache and all_idle:
        free(home.cache.glob("*"))
    for place in _PLACES:
        free(filter(_is_abandoned, home.folder.glob(f"{place}.*{PARTIAL_SUFFIX}")))
    if not dry_run:
        forget_unused(home.weights)
    return freed


def _left_by_a_killed_clean(home: Home) -> Iterator[Path]:
    for place in (*_PLACES, "models/*/versions/"):
        yield from home.folder.glob(f"{place}.*{_TRASH_SUFFIX}")
    # Earlier releases hid a run under this name, and nothing else makes such a folder there.
    yield from filter(Path.is_dir, home.folder.glob(f"runs/*/.*{PARTIAL_SUFFIX}"))


def _old_runs(home: Home, name: str, keep: int, named: str) -> Iterator[Path]:
    runs, registry = home.all_runs(name), home.registry(name)
    try:
        record = registry.record(number) if (number := registry.current_number()) else None
        needed = {home.latest(name), record and record.run}
    except ModelError as error:
        log.warning("The runs of %s are left alone. %s", name, error)
        return
    for run in runs[: max(len(runs) - keep, 0)]:
        if run.folder.name not in needed and run.folder.name not in named and not _is_newer(run):
            yield run.folder


def _is_newer(run: Run) -> bool:
    for name, known in _FORMATS.items():
        try:
            read_versioned(run.folder / name, known)
        except ModelError as error:
            if isinstance(error, NewerFormat):
                return True
    return False


def _named_in_settings(home: Home) -> str:
    """Text that holds the id of every run that a coach.yaml may name as its `checkpoint`."""
    texts = []
    for source in (home.folder, *map(home.source, home.dataset_names())):
        if is_archive(source):
            texts += [text.decode(errors="replace") for text in read_small_files(source, FILE_NAME)]
            continue
        with suppress(OSError):
            texts.append(read_plain_file(source / FILE_NAME, 1 << 20).decode(errors="replace"))
        with suppress(CoachError, AttributeError, TypeError, ValueError):  # It may be a link.
            checkpoint = read_layer(source).values["params"].get("checkpoint")
            texts.append(str(Path(checkpoint).expanduser().resolve()))
    return "\n".join(texts).replace("\0", "")  # As UTF-16 has between its letters.


def _old_copies(home: Home, name: str) -> Iterator[Path]:
    in_use, below = None, home.unpacked / name
    with suppress(CoachError):
        if is_archive(source := home.source(name)):
            in_use = unpacked_folder(source, below)
    return (folder for folder in below.glob("[!.]*") if folder != in_use)


def _is_abandoned(path: Path) -> bool:
    return time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS


def _remove(path: Path) -> None:
    """Hide it at once and then delete it, so that nothing is ever seen half deleted."""
    try:
        if path.suffix != _TRASH_SUFFIX or not path.name.startswith("."):
            path = path.rename(partial_path(path).with_suffix(_TRASH_SUFFIX))
    except FileNotFoundError:
        return  # Another clean has taken it.
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _empty_but_for_the_job(path)
    # Another clean may be deleting the same files. `remove` then raises any real fault.
    shutil.rmtree(path, ignore_errors=True)
    remove(path)


def _empty_but_for_the_job(path: Path) -> None:
    """Delete in place, on a disk too full for a new name. A run is found again by its job."""
    if path.is_symlink():
        return
    for inner in path.glob("*"):
        if inner.name != files.JOB:
            remove(inner)


def remove_containers(home: Home) -> int:
    here = RunContext(home.folder, cache_dir=home.cache)
    return leftovers.remove_leftovers(here) if podman.is_installed() else 0
