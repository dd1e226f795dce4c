"""Stored models whose inputs the runtime makes: the crop, the tiles and the local contrast."""

from pathlib import Path

import pytest

from coach_pipeline import load_model
from tests.stored import UNKNOWN, unpack
from tests.support.helpers import read_json


@pytest.mark.parametrize("recipe", ["anomaly", "classifier", "compact"])
def test_a_stored_model_gives_the_same_scores_and_regions(home, recipe):
    model = load_model(unpack(UNKNOWN, home).registry(recipe).current)
    stored = read_json(home / "verdicts.json")[recipe]
    assert any(then.get("regions") for then in stored)
    for then in stored:
        now = model.inspect(home.joinpath(*Path(then["file"]).parts[-3:])).to_dict()
        assert (now["verdict"], now["label"]) == (then["verdict"], then["label"])
        assert now["score"] == pytest.approx(then["score"], abs=1e-3)
        for ours, theirs in zip(now.get("regions", []), then.get("regions", []), strict=True):
            assert ours["box"] == pytest.approx(theirs["box"], abs=1)
