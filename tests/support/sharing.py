"""Lets tests share what is slow to make, and keeps them from the user's own home."""

import fcntl
import os
import pickle
from contextlib import contextmanager
from functools import wraps

import pytest

from coach_pipeline.datasets.index import cache
from coach_pipeline.defs.fleet import services


def made_once(fixture):
    """Run a fixture once for all xdist workers. It must take `tmp_path_factory`."""

    @wraps(fixture)
    def shared(**fixtures):
        folder = fixtures["tmp_path_factory"].getbasetemp()
        if "PYTEST_XDIST_WORKER" in os.environ:
            folder = folder.parent
        path = folder / f"{fixture.__module__}.{fixture.__name__}.pickle"
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not path.stat().st_size:
                file.write(pickle.dumps(fixture(**fixtures)))
        return pickle.loads(path.read_bytes())

    return shared


@contextmanager
def isolated_home(folder):
    """Have coach keep its home and its cache in the folder, with no webhook and no fleet."""
    variables = ("DAGSTER_HOME", "COACH_WEBHOOK", services.POSTGRES, services.REDIS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COACH_HOME", str(folder / "home"))
        patch.setattr(cache, "USER_CACHE", folder / "cache")
        for name in variables:
            patch.setenv(name, "")  # So that it is restored, whatever a command sets.
            patch.delenv(name)
        yield folder / "home"
