"""What a check remembers, so that unchanged files are not read again. Losing it costs only time."""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from coach_pipeline.datasets.index.listing import Stamp
from coach_runtime.images import decoding
from coach_runtime.locations import home_folder
from coach_runtime.storage import file_sha256, json_sha256, write_text
from coach_runtime.stored import Stored

USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "coach"
_SECOND = 10**9


def folder_for(dataset: Path) -> Path:
    """Return the dataset's cache: in the home if there is one, as a check must not make one."""
    top = home_folder() / "cache" if home_folder().is_dir() else USER_CACHE
    return top / "datasets" / hashlib.sha256(bytes(dataset.resolve())).hexdigest()[:16]


@cache
def rules_version() -> str:
    """Return a hash that changes with the code that reads datasets."""
    sources = [
        *Path(__file__).parents[1].rglob("*.py"),
        *Path(decoding.__file__).parent.glob("*.py"),
    ]
    return json_sha256([file_sha256(path) for path in sorted(sources)])


def are_trustworthy(stamps: Iterable[Stamp]) -> bool:
    """Tell whether no file is so new that it could change again and keep its stamp."""
    recent = time.time_ns() - 3 * _SECOND
    return not any(ctime > recent and ctime % _SECOND == 0 for _, _, ctime in stamps)


def save(value: Stored, path: Path) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, value.model_dump_json())
