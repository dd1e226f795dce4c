import pytest


@pytest.fixture
def parts(home, dataset):
    (home / "datasets").mkdir(parents=True)
    return dataset.rename(home / "datasets" / "parts")
