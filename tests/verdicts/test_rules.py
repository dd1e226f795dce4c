import numpy as np
import pytest
from PIL import Image

from coach_runtime.images.detections import Detections
from coach_runtime.images.masks import encode_mask
from coach_runtime.verdicts.frame_checks import FrameLimits
from coach_runtime.verdicts.frames import measure
from coach_runtime.verdicts.operating_point import (
    AnomalyPrediction,
    DetectorPrediction,
    OperatingPoint,
    decide,
)
from coach_runtime.verdicts.rules import Rules

THRESHOLDS = {"pit": 0.2, "screw": 0.6}
PIT, SCREW = ("pit", 0.5, (10, 10, 20, 14)), ("screw", 0.9, (50, 50, 70, 70))


def found(*rows, masks=None):
    labels, scores, boxes = zip(*rows, strict=True) if rows else ((), (), ())
    boxes, ids = np.float32(boxes).reshape(-1, 4), (1,) * len(rows)
    return Detections(boxes, np.float32(scores), np.array(labels, str), ids, (100, 100), masks)


def judged(candidates, rules):
    return decide(DetectorPrediction(candidates), OperatingPoint(THRESHOLDS, rules))


@pytest.mark.parametrize(
    ("rows", "rules", "verdict", "label"),
    [
        ([], {}, "ok", None),
        ([PIT], {}, "nok", "pit"),
        ([("pit", 0.2, PIT[2]), ("screw", 0.59, SCREW[2])], {}, "nok", "pit"),
        ([("pit", 0.199, PIT[2])], {}, "ok", None),
        ([PIT, SCREW], {"ignore": ["screw"]}, "nok", "pit"),
        ([PIT], {"ignore": ["pit"]}, "ok", None),
        ([PIT], {"min_size": 10}, "nok", "pit"),
        ([PIT], {"min_size": 11}, "ok", None),
        ([PIT], {"min_area": 41}, "ok", None),
        ([PIT], {"region": [19, 0, 999, 999]}, "nok", "pit"),
        ([PIT], {"region": [20, 0, 999, 999]}, "ok", None),
        ([SCREW] * 2, {"count": {"screw": 2}}, "ok", None),
        ([SCREW] * 3, {"count": {"screw": 2}}, "nok", "screw"),
        ([SCREW, ("screw", 0.5, PIT[2])], {"count": {"screw": 2}}, "nok", "screw"),
        ([SCREW, PIT], {"count": {"screw": 1}}, "nok", "pit"),
        ([], {"count": {"screw": 1}}, "nok", "screw"),
    ],
)
def test_the_rules(rows, rules, verdict, label):
    result = judged(found(*rows), Rules.parse({"rules": rules}))
    assert (result.verdict, result.label) == (verdict, label)


def test_a_near_miss_scores_but_is_no_detection():
    result = judged(found(("screw", 0.5, SCREW[2])), Rules())
    assert (result.score, len(result.detections)) == (pytest.approx(0.4), 0)


def test_a_mask_decides_the_area_and_the_region():
    crack = found(("pit", 0.9, (0, 0, 100, 100)), masks=(encode_mask(np.eye(100, dtype=bool)),))
    rules = Rules(min_area=101), Rules(region=[60, 0, 100, 40]), Rules(region=[0, 0, 2, 2])
    assert [len(one.violations(crack)) for one in rules] == [0, 0, 1]


def test_an_anomaly_outside_the_region_does_not_count():
    (patches := np.zeros((5, 5), np.float32))[1, 3] = 0.9
    regions = [0, 0, 40, 50], [60, 0, 100, 50]
    seen = AnomalyPrediction(0.8, patches, (100, 50))
    results = [decide(seen, OperatingPoint({"nok": 0.5}, Rules(region=r))) for r in regions]
    assert [one.verdict for one in results] == ["ok", "nok"]


def frame(level, noise, size=(200, 150)):
    pixels = np.random.default_rng(round(100 * abs(level))).normal(level, noise, size[::-1])
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")


@pytest.mark.parametrize(
    ("trained", "given", "words"),
    [
        ((130, 20), (90, 14), None),
        ((130, 20), (20, 4), "black"),
        ((130, 20), (275, 40), "blown out"),
        ((130, 20), (130, 2), "blank"),
        ((130, 20), (130, 20, (20, 20)), "only 20 x 20"),
        ((8, 3), (7, 3), None),
        ((8, 3), (0, 1), "black"),
        ((251, 4), (252, 4), None),
        ((251, 4), (255, 0), "blown out"),
        ((130, 80), (130, 5), None),
        ((-12, 5), (0, 0), "blank"),
    ],
)
def test_a_frame_is_judged_against_the_training_images(trained, given, words):
    images = [frame(trained[0] + n / 100, trained[1]) for n in range(59)] + [frame(0, 0)]
    fault = FrameLimits.parse(FrameLimits.of(map(measure, images)).as_fields()).fault(
        measure(frame(*given))
    )
    assert words in fault if words else fault is None
