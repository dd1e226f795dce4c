"""What each dataset holds, and what it was last run on."""

import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from coach_pipeline.contract.params import essential
from coach_pipeline.datasets.corrections import is_labelled_by
from coach_pipeline.datasets.index.listing import Stamp, list_files, stamp_of
from coach_pipeline.datasets.index.tree import name_of
from coach_pipeline.datasets.label_sets import LabelSet, LabelStore
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.home.gate import GateRules
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.project import Project
from coach_pipeline.training import base_weights
from coach_pipeline.training.sources import trainer_key
from coach_runtime.clutter import is_clutter_file
from coach_runtime.errors import CoachError
from coach_runtime.storage import json_sha256, write_text
from coach_runtime.stored import Stored

_WORTH_A_RUN = {"model", "runner", "device", "processes", "memory", "promote"}
_WORTH_A_RUN |= {*GateRules.model_fields, *DatasetOptions.model_fields} - {"compare"}

_CHUNK = 1 << 25


class Attempt(Stored):
    id: str
    content: str
    # Known once the run has ended in a way that the same inputs would only repeat.
    inputs: dict[str, str] | None = None
    failure: str | None = None


def _path(home: Home, name: str) -> Path:
    return home.state(name) / "attempt.json"


def last_attempt(home: Home, name: str) -> Attempt | None:
    return Attempt.read_or_none(_path(home, name))


def begin(home: Home, name: str, id_: str) -> None:
    content = list_dataset(home, name).content()
    home.state(name).mkdir(parents=True, exist_ok=True)
    Attempt(id=id_, content=str(content)).write(_path(home, name))


def end(project: Project, id_: str, failure: str | None = None) -> None:
    attempt = last_attempt(project.home, project.name)
    if attempt and attempt.id == id_:
        with suppress(CoachError):  # Settings that are wrong show for themselves.
            attempt.inputs = inputs_of(project)
            attempt.failure = failure
            attempt.write(_path(project.home, project.name))


def inputs_of(project: Project) -> dict[str, str]:
    """Return a key for each thing beside the data that a run depends on, fetching nothing."""
    settings = project.settings
    params = project.params()
    chosen = [settings.model_dump(include=_WORTH_A_RUN), essential(params.model_dump(mode="json"))]
    # In a fleet, the schedule's machine has other downloads than the workers.
    by_name = project.home.fleet.is_dir()
    return {
        "the settings": json_sha256(chosen),
        "the base weights": _weights(params.checkpoint or project.recipe.base_model, by_name),
        "the trainer": settings.image or trainer_key(project.recipe),
    }


def _weights(source: str | None, by_name: bool) -> str:
    if not source:
        return str(source)
    folder: Path | None = Path(source).expanduser()
    if folder and not (by_name or folder.exists()):
        with suppress(ValueError):  # Neither a path nor a hub id.
            folder = base_weights.find_fetched(source)
    if not (folder and folder.is_dir()):
        return source
    paths = base_weights.base_files(folder)
    return json_sha256([source, [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in paths]])


class _Index(Stored):
    """Each file's stamp, how many bytes have been hashed, and their hash."""

    files: dict[str, tuple[Stamp, int, str]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Listing:
    source: Path
    stamps: dict[str, Stamp]  # With hidden files, which are where rsync writes.
    index: Path
    labels: Path  # The names of its files start with a slash, as none of a dataset's can.
    is_being_sorted: bool = False  # It is a pile, and nobody has finished sorting it.

    @property
    def is_empty(self) -> bool:
        return self.is_being_sorted or all(is_clutter_file(name_of(file)) for file in self.stamps)

    def content(self, deadline: float = float("inf")) -> str | None:
        """Return a hash of the files' bytes and names, or None if that needs another call."""
        known = (_Index.read_or_none(self.index) or _Index()).files
        found = {}
        has_time = True
        for name, stamp in self.stamps.items():
            if is_clutter_file(name_of(name)):
                continue
            key = ascii(name)
            path = self.labels / name[1:] if name.startswith("/") else self.source / name
            entry = known[key] if key in known and known[key][0] == stamp else (stamp, 0, "")
            while entry[1] < stamp[0] and has_time:
                entry = _hash_more(path, *entry)
                has_time = time.monotonic() < deadline
            found[key] = entry
        if found != known:
            self.index.parent.mkdir(parents=True, exist_ok=True)
            write_text(self.index, _Index.model_construct(files=found).model_dump_json())
        if any(done < stamp[0] for stamp, done, _ in found.values()):
            return None
        return json_sha256({name: digest for name, (_, _, digest) in found.items()})


def _hash_more(path: Path, stamp: Stamp, done: int, digest: str) -> tuple[Stamp, int, str]:
    """Chain one more chunk onto the hash, so that a large file can take several ticks."""
    try:
        with path.open("rb") as file:
            file.seek(done)
            chained = hashlib.sha256(digest.encode())
            chained.update(file.read(min(_CHUNK, stamp[0] - done)))
    except OSError:
        return stamp, stamp[0], "unreadable"
    return stamp, done + _CHUNK, chained.hexdigest()[:32]


def list_dataset(home: Home, name: str) -> Listing:
    source = home.source(name)
    index = home.state(name) / "files.json"
    labels = home.labels(name)
    sets = _readable_sets(labels)
    live = [one for one in sets.values() if not one.withdrawn]
    is_being_sorted = is_labelled_by(live) and all(one.is_open for one in live)
    # A set that still takes answers must not start a run at every pause.
    unfinished = {path for path, one in sets.items() if one.is_open and not one.withdrawn}
    stamps = {f"/{path.name}": stamp_of(path) for path in labels.paths() if path not in unfinished}
    if source.is_dir():
        return Listing(source, list_files(source) | stamps, index, labels.folder, is_being_sorted)
    stamps = {source.name: stamp_of(source)} | stamps
    return Listing(source.parent, stamps, index, labels.folder, is_being_sorted)


def _readable_sets(labels: LabelStore) -> dict[Path, LabelSet]:
    found = {}
    for path in labels.paths():
        with suppress(CoachError):  # A run will say what is wrong with it.
            found[path] = labels.read(path)
    return found
