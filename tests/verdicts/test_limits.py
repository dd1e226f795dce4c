"""Sizes in millimetres, each class's limits, and regions that follow the part."""

import math
from contextlib import suppress

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial.distance import pdist

from coach_pipeline.tasks.rules.fields import as_fields
from coach_pipeline.tasks.rules.settings import RuleSettings
from coach_runtime.images.blobs import blobs_of
from coach_runtime.images.detections import Detections
from coach_runtime.images.locating import Pose
from coach_runtime.images.masks import encode_mask
from coach_runtime.verdicts.limits import Size
from coach_runtime.verdicts.operating_point import (
    AnomalyPrediction,
    DetectorPrediction,
    OperatingPoint,
    decide,
)
from coach_runtime.verdicts.regions import Polygon
from coach_runtime.verdicts.rules import Rules
from tests.support.washers import SIZE, pose_of, washer


def outlined(*masks, scores=None, label="pit"):
    boxes = [Image.fromarray(mask).getbbox() for mask in masks]
    return Detections(
        np.float32(boxes),
        np.float32(scores or [0.9] * len(masks)),
        np.full(len(masks), label),
        (1,) * len(masks),
        masks[0].shape[::-1],
        tuple(map(encode_mask, masks)),
    )


def block(left, top, width, height):
    mask = np.zeros(SIZE[::-1], bool)
    mask[top : top + height, left : left + width] = True
    return mask


def rules_of(**given):
    return Rules.parse(as_fields(RuleSettings(**given)))


def judged(found, rules, pose=None):
    return decide(DetectorPrediction(found, pose=pose), OperatingPoint({"pit": 0.5}, rules))


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ({"limits": {"pit": {"area": "0.5 mm2"}}}, "Pit of 0.62 mm2, over the limit of 0.5."),
        ({"limits": {"pit": {"area": "0,62mm²"}}}, None),
        ({"limits": {"pit": {"area": "0.619 mm^2"}}}, "Pit of 0.62 mm2, over the limit of 0.619."),
        ({"limits": {"pit": {"length": "3 mm"}}}, "Pit 3.1 mm long, over the limit of 3."),
        ({"limits": {"pit": {"length": "3.1 mm"}}}, "Pit 3.102 mm long, over the limit of 3.1."),
        ({"limits": {"pit": {"width": "150 µm"}}}, "Pit 200 um wide, over the limit of 150."),
        ({"limits": {"default": {"width": "3 px"}}}, None),
        ({"min_area": "0.5 mm2"}, "Pit of 0.62 mm2, over the limit of 0.5."),
        ({"min_area": 62}, "Pit of 62 px2, at the limit of 62."),
        ({"min_size": "3.2 mm"}, None),
        ({"min_size": "3 mm", "region": [0, 0, 39, 99]}, None),
        ({"min_area": 5, "region": [38, 0, 99, 99]}, "Pit of 6 px2, over the limit of 5."),
    ],
)
def test_the_reason_gives_the_figure_and_the_limit(rules, reason):
    result = judged(outlined(block(10, 10, 31, 2)), rules_of(mm_per_pixel=0.1, **rules))
    assert result.verdict == ("nok" if reason else "ok")
    assert result.reason == (reason or "No defect that counts was found.")
    assert result.to_dict()["detections"][0]["violation"] == reason


@pytest.mark.parametrize(
    ("limits", "score", "reason"),
    [
        ({"count": 1}, 0.8, "It has 3 of pit, over the limit of 1."),
        ({"count": 3}, 0.4, None),
        ({"count": 4}, 0, None),
        ({"total_area": 250}, 0.6, "Pit of 300 px2 in all, over the limit of 250."),
        ({"total_area": 300}, 0.4, None),
    ],
)
def test_a_total_scores_as_the_defect_that_tips_it(limits, score, reason):
    pits = outlined(*(block(20 * n, 0, 10, 10) for n in range(4)), scores=[0.6, 0.9, 0.4, 0.8])
    result = judged(pits, rules_of(limits={"pit": limits}))
    assert result.score == pytest.approx(score)
    assert result.reason == (reason or "No defect that counts was found.")


def test_each_region_has_its_own_limits_and_only_what_lies_in_it(tmp_path):
    Image.fromarray(block(300, 0, 20, 20)).save(tmp_path / "logo.png")
    rules = rules_of(
        limits={"pit": {"area": 150}},
        regions={
            "seal": {"ring": [100, 100, 40, 60], "limits": {"pit": {"count": 0}}},
            "face": {"polygon": [[200, 0], [300, 0], [200, 100]]},
            "logo": {"mask": str(tmp_path / "logo.png"), "limits": {"default": {"area": 50}}},
        },
    )
    reasons = {
        (95, 95, 10, 10): None,
        (148, 98, 2, 2): "It has 1 of pit in seal, over the limit of 0.",
        (205, 5, 20, 10): "Pit of 200 px2 in face, over the limit of 150.",
        (170, 5, 40, 10): None,
        (310, 10, 30, 30): "Pit of 100 px2 in logo, over the limit of 50.",
        (315, 15, 30, 30): None,
    }
    for box, reason in reasons.items():
        result = judged(outlined(block(*box)), rules)
        assert (result.reason if result.verdict == "nok" else None) == reason


def test_an_anomalys_regions_have_limits_too():
    (patches := np.zeros((10, 10), np.float32))[4, 4] = 1
    seen = AnomalyPrediction(0.8, patches, (100, 100))
    small, large = (
        decide(seen, OperatingPoint({"nok": 0.5}, rules_of(mm_per_pixel=0.1, limits=limits)))
        for limits in ({"anomaly": {"area": area}} for area in ("0.2 mm2", "2 mm2"))
    )
    assert (small.verdict, large.verdict) == ("nok", "ok")
    area = small.regions.areas[0] / 100
    assert small.reason.endswith(f"Anomaly of {area:.2g} mm2, over the limit of 0.2.")


@pytest.fixture(scope="module")
def following(tmp_path_factory):
    washer().save(path := tmp_path_factory.mktemp("rules") / "reference.png")
    return rules_of(reference=str(path), regions={"tab": {"box": [215, 135, 255, 165]}})


@given(st.floats(-180, 180), st.floats(-40, 40), st.floats(-20, 20))
def test_regions_follow_a_part_that_shifts_and_turns(following, degrees, x, y):
    true = pose_of(degrees, x, y)
    pose = following.locate(washer(true, light=0.7))
    corners = np.array([[215.0, 135], [255, 165], [150, 150]])
    assert abs(pose.to_frame(corners) - true.to_frame(corners)).max() < 1
    inside, outside = (
        judged(outlined(block(*np.round(point - 2).astype(int), 4, 4)), following, pose).verdict
        for point in true.to_frame(np.array([[235.0, 150], [165, 150]]))
    )
    assert (inside, outside) == ("nok", "ok")


def test_a_part_that_cannot_be_located_is_an_error(following):
    noise = np.random.default_rng(0).integers(0, 256, (*SIZE[::-1], 3), np.uint8)
    frames = Image.new("RGB", SIZE, "grey"), Image.fromarray(noise), washer(Pose(0, 160, 0))
    assert [following.locate(frame) for frame in frames] == [None] * 3
    filled = washer()
    ImageDraw.Draw(filled).ellipse((100, 50, 299, 249), outline=(190,) * 3, width=30)
    assert following.locate(filled) is None  # With no notch, its angle cannot be told.
    result = judged(outlined(block(0, 0, 4, 4)), following, None)
    assert (result.verdict, "could not be located" in result.reason) == ("error", True)


@given(arrays(bool, st.tuples(st.integers(1, 12), st.integers(1, 12))).filter(np.any))
def test_length_and_width_agree_with_scipy(mask):
    (blob,) = blobs_of(outlined(mask))
    assert blob.length == pytest.approx(pdist(np.argwhere(mask)).max(initial=0) + 1, abs=0.01)
    at_a_pixel = 2 * ndimage.distance_transform_edt(np.pad(mask, 1)).max() - 1
    assert at_a_pixel - 1e-4 <= blob.width <= at_a_pixel + math.sqrt(2) + 1e-4


@pytest.mark.parametrize(("width", "radius"), [(6, 100), (300, 400)])
def test_a_bent_scratch_is_as_wide_as_its_stroke(width, radius):
    picture = Image.new("1", (900, 900))
    ImageDraw.Draw(picture).arc((50, 50, 50 + 2 * radius, 50 + 2 * radius), 0, 180, 1, width)
    (blob,) = blobs_of(outlined(np.array(picture)))
    assert (blob.length, blob.width) == pytest.approx((2 * radius, width), abs=1.5, rel=0.01)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=3, max_size=8))
def test_a_polygon_agrees_with_shapely(corners):
    points = np.random.default_rng(0).uniform(0, 30, (200, 2))
    theirs = shapely.make_valid(shapely.Polygon(corners), method="linework")
    if shapely.Polygon(corners).is_valid:
        expected = shapely.contains_xy(theirs, *points.T)
        assert (Polygon(np.array(corners, float)).contains(points) == expected).all()


@given(
    st.integers(0, 10**9).map(lambda n: n / 10**4),
    st.sampled_from(["mm", "um", "cm", "in", "px"]),
    st.sampled_from([1, 2]),
)
def test_a_size_comes_back_as_it_was_written(value, unit, power):
    size = Size(value, unit, power)
    assert Size.parse(str(size), power) == size


@given(st.text("0123456789.,- emMpx²2^µ\n", max_size=10), st.sampled_from([1, 2]))
def test_any_text_is_a_size_or_is_refused(text, power):
    with suppress(ValueError):
        assert 0 <= Size.parse(text, power).value <= 1e12
