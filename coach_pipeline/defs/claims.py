"""Locked files that tell any machine which runs, and which of their steps, are alive."""

import os
import signal
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from coach_pipeline.home.layout import Home
from coach_pipeline.locks import holding, is_held
from coach_runtime.storage import partial_path


def of_runs(home: Home) -> Path:
    """Return the folder with a file for each Dagster run, named by its id."""
    return home.folder / "state" / "running"


def of_steps(home: Home) -> Path:
    """Return the folder with a file for each step on a worker, named `RUN_ID.TASK_ID`."""
    return home.folder / "state" / "steps"


@contextmanager
def claimed(path: Path, content: str = "") -> Iterator[None]:
    """Hold a locked file for the block. If the process dies, the file stays, unlocked."""
    partial = partial_path(path)
    with holding(partial):
        partial.write_text(content)
        partial.replace(path)  # Locked before anyone can see it.
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def claimed_run(home: Home, run_id: str) -> AbstractContextManager[None]:
    return claimed(of_runs(home) / run_id, f"{socket.gethostname()} {os.getpid()}")


def interrupt_run(home: Home, run_id: str) -> bool:
    """Send a run SIGINT, only once, if its process is on this machine."""
    path = of_runs(home) / run_id
    with suppress(OSError, ValueError):
        host, _, pid = path.read_text().partition(" ")
        if host == socket.gethostname() and is_held(path):
            os.truncate(path, 0)
            os.kill(int(pid), signal.SIGINT)
            return True
    return False


def abandoned(folder: Path, pattern: str = "[!.]*") -> list[Path]:
    return [path for path in folder.glob(pattern) if not is_held(path) and path.exists()]


def any_alive(home: Home) -> bool:
    return any(map(is_held, of_runs(home).glob("*")))
