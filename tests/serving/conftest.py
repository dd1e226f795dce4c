import pytest

from tests.stored import RELEASE, unpack


@pytest.fixture
def stored(home):
    """A released home, whose `parts` is a small real detector."""
    return unpack(RELEASE, home)


@pytest.fixture
def photos(stored):
    return sorted(stored.datasets.glob("parts/valid/*.jpg"))
