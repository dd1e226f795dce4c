from itertools import count

import pytest

from benchmarks.line import distinct_frame
from tests.stored import LINE, RELEASE, unpack


@pytest.fixture
def stored(home):
    """A released home, whose `parts` is a small real detector."""
    return unpack(RELEASE, home)


@pytest.fixture
def photos(stored):
    return sorted(stored.datasets.glob("parts/valid/*.jpg"))


class Plates:
    """A stored `anomaly` model, and frames for it that are never the same twice."""

    def __init__(self, home):
        self.model, self._numbers = home.registry("plates").current, count()
        self._good, self._faulty = (
            (home.datasets / f"plates/test/{kind}/01.jpg").read_bytes() for kind in ("good", "spot")
        )

    def good(self):
        return distinct_frame(self._good, next(self._numbers))

    def faulty(self):
        return distinct_frame(self._faulty, next(self._numbers))


@pytest.fixture(scope="session")
def plates(tmp_path_factory):
    return Plates(unpack(LINE, tmp_path_factory.mktemp("plates") / "home"))
