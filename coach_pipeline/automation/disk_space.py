"""How much a home takes, where a file with several names counts once."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from coach_pipeline.home.layout import Home


def _statuses(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    path = path.parent.resolve() / path.name
    inside = (Path(top, name) for top, _, names in os.walk(path) for name in names)
    for file in (path, *(() if path.is_symlink() else inside)):
        with suppress(OSError):  # It has just gone.
            yield file, file.lstat()


def home_bytes(home: Home) -> int:
    """Without the datasets, which are the user's."""
    folders = (path for path in home.folder.glob("*") if path != home.datasets)
    return sum({s.st_ino: s.st_size for path in folders for _, s in _statuses(path)}.values())


class DiskSpace:
    def __init__(self, home: Home) -> None:
        self._gone, self._names = defaultdict[int, set[Path]](set), dict[int, int]()
        for name, status in _statuses(home.weights):  # These go with a file's last other name.
            if status.st_nlink > 1:
                self._gone[status.st_ino].add(name)

    def free(self, path: Path) -> int:
        """What removing it frees, after all that this was asked about before."""
        freed = 0
        for name, status in _statuses(path):
            if name not in (gone := self._gone[status.st_ino]):
                gone.add(name)
                names = self._names.setdefault(status.st_ino, status.st_nlink)
                freed += status.st_size * (len(gone) == names)
        return freed
