"""Locked files that tell any machine which runs, and which of their steps, are alive."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from coach_pipeline.contract.atomic import partial_path
from coach_pipeline.home.layout import Home
from coach_pipeline.storage.locks import holding, is_held


def of_runs(home: Home) -> Path:
    """A file for each Dagster run, named by its id."""
    return home.folder / "state" / "running"


def of_steps(home: Home) -> Path:
    """A file for each step on a worker, named `RUN_ID.TASK_ID`."""
    return home.folder / "state" / "steps"


@contextmanager
def claimed(path: Path, content: str = "") -> Iterator[None]:
    """The file goes with the block, unless the process dies. Then only its lock does."""
    with holding(partial := partial_path(path)):
        partial.write_text(content)
        partial.replace(path)  # Locked before anyone can see it.
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def abandoned(folder: Path, pattern: str = "[!.]*") -> list[Path]:
    return [path for path in folder.glob(pattern) if not is_held(path) and path.exists()]


def any_alive(home: Home) -> bool:
    return any(map(is_held, of_runs(home).glob("*")))
