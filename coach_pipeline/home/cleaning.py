"""`coach clean` and `max_gb`. Cleaning needs no free space, and spares datasets and versions."""

import errno
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from coach_pipeline.datasets.index.archives import is_archive, read_small_files, unpacked_folder
from coach_pipeline.datasets.index.tree import read_plain_file
from coach_pipeline.datasets.text import decode_text
from coach_pipeline.home.layout import Home, is_usable_name
from coach_pipeline.home.registry import Registry
from coach_pipeline.home.settings import FILE_NAME, read_layer
from coach_pipeline.home.weights import forget_unused
from coach_pipeline.locks import holding_if_free
from coach_pipeline.training import podman
from coach_pipeline.training.context import RunContext
from coach_pipeline.training.run_folder import Run
from coach_runtime import files
from coach_runtime.errors import CoachError, ModelError, NewerFormat
from coach_runtime.models.folder import log
from coach_runtime.models.manifest import FORMAT_VERSION
from coach_runtime.storage import PARTIAL_SUFFIX, partial_path, read_versioned, remove

_ABANDONED_SECONDS = 24 * 3600
_FORMATS = dict.fromkeys((files.JOB, files.TRAINING, files.METRICS, files.GATE), 1)
_FORMATS[files.MANIFEST] = FORMAT_VERSION
_PLACES = ("runs/*/", "cache/", "cache/*/", "unpacked/*/", "state/webhook/")
_TRASH_SUFFIX = ".removed"  # Unlike a partial file, it is no other process's work in progress.


def clean(home: Home, keep: int, with_cache: bool, dry_run: bool) -> dict[Path, int]:
    """Remove what is no longer needed, except of datasets in use. Return each path's size."""
    freed: dict[Path, int] = {}
    bytes_freed_by = _space_counter(home)

    def free(paths: Iterable[Path]) -> None:
        for path in sorted(paths):
            if freed.keys().isdisjoint([path, *path.parents]):
                freed[path] = bytes_freed_by(path)
                if not dry_run:
                    _remove(path)

    free(_left_by_a_killed_clean(home))
    for folder in home.folder.glob("models/[!.]*/"):
        with Registry(folder).abandoned_copies(dry_run) as copies:
            free(copies)
    named = _named_in_settings(home)
    all_idle = True
    places = ("runs", "unpacked", "state/datasets")
    names = {path.name for place in places for path in home.folder.glob(f"{place}/*")}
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


def keep_within_limit(home: Home) -> list[str]:
    """Remove the oldest runs, and then the cache, to meet `max_gb`. Return what to tell."""
    limit = home.settings().max_gb
    if limit is None:
        return []
    size = before = home_bytes(home)
    counts = (len(home.all_runs(path.name)) for path in home.folder.glob("runs/[!.]*/"))
    keep = max(counts, default=0)
    while size > limit * 1e9 and keep >= 0:
        keep -= 1
        size -= sum(clean(home, max(keep, 1), with_cache=keep < 0, dry_run=False).values())
    news = []
    if size < before:
        news.append(f"Freed {(before - size) / 1e9:.2f} GB, to keep within max_gb.")
    if size > limit * 1e9:
        news.append(
            f"{home.folder} takes {size / 1e9:.2f} GB, over max_gb, {limit:g}. The rest is "
            "versions, labels, logs and runs that are still needed. Raise max_gb."
        )
    return news


def remove_containers(home: Home) -> int:
    here = RunContext(home.folder, cache_dir=home.cache)
    return podman.remove_leftovers(here) if podman.is_installed() else 0


def home_bytes(home: Home) -> int:
    """Return the home's size without the datasets, which are the user's."""
    folders = (path for path in home.folder.glob("*") if path != home.datasets)
    return sum({s.st_ino: s.st_size for path in folders for _, s in _stat_tree(path)}.values())


def _space_counter(home: Home) -> Callable[[Path], int]:
    """Return a function that says what removing a path frees, after those it was given before."""
    gone = defaultdict[int, set[Path]](set)  # Each inode's removed names.
    link_counts: dict[int, int] = {}
    for name, status in _stat_tree(home.weights):  # These go with a file's last other name.
        if status.st_nlink > 1:
            gone[status.st_ino].add(name)

    def bytes_freed_by(path: Path) -> int:
        freed = 0
        for name, status in _stat_tree(path):
            inode = status.st_ino
            if name not in gone[inode]:
                gone[inode].add(name)
                if len(gone[inode]) == link_counts.setdefault(inode, status.st_nlink):
                    freed += status.st_size
        return freed

    return bytes_freed_by


def _stat_tree(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    path = path.parent.resolve() / path.name
    inside = (Path(top, name) for top, _, names in os.walk(path) for name in names)
    for file in (path, *(() if path.is_symlink() else inside)):
        with suppress(OSError):  # It has just gone.
            yield file, file.lstat()


def _left_by_a_killed_clean(home: Home) -> Iterator[Path]:
    for place in (*_PLACES, "models/*/versions/"):
        yield from home.folder.glob(f"{place}.*{_TRASH_SUFFIX}")
    # Earlier releases hid a run under this name, and nothing else makes such a folder there.
    yield from filter(Path.is_dir, home.folder.glob(f"runs/*/.*{PARTIAL_SUFFIX}"))


def _old_runs(home: Home, name: str, keep: int, named: str) -> Iterator[Path]:
    runs = home.all_runs(name)
    registry = home.registry(name)
    try:
        current = registry.current_number()
        record = registry.record(current) if current else None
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
        except NewerFormat:
            return True
        except ModelError:
            continue
    return False


def _named_in_settings(home: Home) -> str:
    """Return text that holds the id of every run that a coach.yaml may name as its `checkpoint`."""
    texts = []
    for source in (home.folder, *map(home.source, home.dataset_names())):
        if is_archive(source):
            texts += [decode_text(text, "replace") for text in read_small_files(source, FILE_NAME)]
            continue
        with suppress(OSError):
            texts.append(decode_text(read_plain_file(source / FILE_NAME, 1 << 20), "replace"))
        with suppress(CoachError, AttributeError, TypeError, ValueError):  # It may be a link.
            checkpoint = read_layer(source).values["params"].get("checkpoint")
            texts.append(str(Path(checkpoint).expanduser().resolve()))
    return "\n".join(texts).replace("\0", "")  # As UTF-16 has between its letters.


def _old_copies(home: Home, name: str) -> Iterator[Path]:
    below = home.unpacked / name
    in_use = None
    with suppress(CoachError):
        source = home.source(name)
        if is_archive(source):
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
