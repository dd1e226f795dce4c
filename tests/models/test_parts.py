"""A part's verdict, and `decide`, on each default recipe."""

from dataclasses import dataclass, replace
from itertools import permutations

import pytest
from PIL import Image

from coach_runtime import InputError, Model, Part, Prediction, Verdict, decide, load_model
from tests.stored import LINE, unpack

STORED = {
    "anomaly": ("plates", "test/good/00.jpg", "test/spot/00.jpg"),
    "classifier": ("sorted", "valid/ok/00.jpg", "valid/spot/00.jpg"),
}


@dataclass
class Line:
    model: Model
    images: dict  # One for each verdict.


@pytest.fixture(params=["compact", "anomaly", "classifier"])
def line(request, home):
    if request.param == "compact":
        run = request.getfixturevalue("compact_run")
        current = run.home / "models/scratches/current"
        good = min(run.dataset.glob("valid/good/*"))
        faulty = run.images[0]
    else:
        name, good, faulty = STORED[request.param]
        current = unpack(LINE, home).registry(name).current
        good = home / "datasets" / name / good
        faulty = home / "datasets" / name / faulty
    black = Image.new("RGB", Image.open(good).size)
    return Line(load_model(current), {"ok": good, "nok": faulty, "error": black})


@pytest.mark.parametrize("worst", ["ok", "error", "nok"])
def test_a_part_gets_its_worst_views_verdict(line, worst):
    by_severity = ["ok", "error", "nok"]
    alone = line.model.inspect(line.images[worst])
    assert (alone.verdict, alone.part_id, alone.view) == (worst, None, None)
    assert "view" not in alone.to_dict()
    for order in permutations(by_severity[: by_severity.index(worst) + 1]):
        views = {f"{verdict} side": line.images[verdict] for verdict in order}
        result = line.model.inspect(Part("A-1", views))
        assert isinstance(result, Verdict)
        assert (result.part_id, result.view) == ("A-1", f"{worst} side")
        assert result.to_dict() == alone.to_dict() | {"part_id": "A-1", "view": f"{worst} side"}


def test_an_unreadable_view_keeps_a_part_from_passing(line):
    result = line.model.inspect(Part(None, {"top": line.images["ok"], "side": b"no image"}))
    assert (result.verdict, result.part_id, result.view) == ("error", None, "side")
    with pytest.raises(InputError, match="not an image"):
        line.model.predict(b"no image")


@pytest.mark.parametrize("views", [{}, None, ["top.jpg"], "top.jpg"], ids=str)
def test_a_part_without_named_views_is_refused(views):
    with pytest.raises(InputError, match="needs its images by view"):
        Part("A-1", views)


def test_decide_agrees_with_inspect(line):
    model = line.model
    signature = {"model_version": 1, "model_sha256": model.sha256}
    for verdict, image in line.images.items():
        prediction = model.predict(image)
        assert isinstance(prediction, Prediction)
        decided = decide(prediction, model.operating_point)
        assert decided.verdict == verdict
        assert decided.to_dict() | signature == model.inspect(image).to_dict()


def test_one_prediction_can_be_judged_at_other_thresholds(line):
    point = line.model.operating_point
    prediction = line.model.predict(line.images["nok"])
    lenient = replace(point, thresholds=dict.fromkeys(point.thresholds, 1.0))
    assert decide(prediction, lenient).verdict != "nok"
    assert decide(prediction, point).verdict == "nok"
