"""From a part in a server's log to the model that judged it, and where that came from."""

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from coach_pipeline.contract.labels import LabelledImages
from coach_pipeline.home.layout import Home
from coach_pipeline.home.registry import Registry, Version
from coach_runtime import files
from coach_runtime.errors import InputError
from coach_runtime.images.decoding import IMAGE_SUFFIXES
from coach_runtime.locations import inspections_folder
from coach_runtime.station.log.format import FILE_NAME
from coach_runtime.station.log.history import find_parts, first_time
from coach_runtime.storage import file_sha256


def trace(home: Home, words: str, logs: Sequence[Path] = ()) -> list[dict[str, Any]]:
    """Return every inspection of the part with that id, or of that image file."""
    logs = logs or sorted(path.parent for path in inspections_folder().glob(f"*/{FILE_NAME}"))
    for folder in logs:
        if not (folder / FILE_NAME).is_file():
            raise InputError(f"{folder} has no {FILE_NAME}. Give --log a server's log folder.")
    path = Path(words)
    sha256 = file_sha256(path) if os.path.isfile(path) else words  # noqa: PTH113 (it never raises)
    parts = [part for folder in logs for part in find_parts(folder, words, sha256)]
    if not parts and sha256 == words and path.suffix.lower() in IMAGE_SUFFIXES:
        parts = [part for folder in logs for part in find_parts(folder, path.stem, None)]
    if not parts:
        oldest = min(filter(None, map(first_time, logs)), default=None)
        reach = f" It has every part since {oldest}." if oldest else ""
        raise InputError(
            f"No part with the id or image {words!r:.200} is in "
            f"{', '.join(map(str, logs)) or inspections_folder()}.{reach} Check it, or give --log."
        )
    rows = [(row, part["time"]) for part in parts for row in (part, *part.get("views", ()))]
    origins = {row["model_sha256"]: row["model"] for row, _ in rows}
    found = {sha256: _find_version(home, facts) for sha256, facts in origins.items()}
    data = {sha256: one and _data(*one) for sha256, one in found.items()}
    for row, time in rows:
        version = found[row["model_sha256"]]
        row["data"] = data[row["model_sha256"]]
        row["put_live"] = version and _put_live(*version, time)
    return sorted(parts, key=lambda part: part["time"])


def _find_version(home: Home, facts: dict[str, Any]) -> tuple[Registry, Version] | None:
    """Find it by number and run, which an export keeps whatever its folder is called."""
    for registry in home.registries():
        if facts.get("version") in registry.numbers():
            record = registry.record(facts["version"])
            if record and record.run == facts["run"]:
                return registry, record
    return None


def _data(registry: Registry, record: Version) -> dict[str, Any]:
    about: dict[str, Any] = {"dataset": registry.folder.name, "file": None, "images": {}}
    path = registry.path(record.number) / files.DATASET
    if path.exists():
        splits = LabelledImages.read(path).splits
        about |= {"file": path, "images": {name: len(s.samples) for name, s in splits.items()}}
    return about


def _put_live(registry: Registry, record: Version, time: str) -> dict[str, Any] | None:
    """Describe the last switch to that version before the part was judged."""
    own = [one for one in registry.switches().switches if one.version == record.number]
    before = [one for one in own if one.time <= datetime.fromisoformat(time)] or own[:1]
    if not before:
        return None
    how = {"gate_faults": record.verdict.faults, "pinned_from": record.pinned_from}
    return before[-1].model_dump(mode="json") | how
