import numpy as np
import pytest
from scipy import stats

from coach_pipeline.contract.labels import Annotation, Sample, SortedSplit
from coach_pipeline.tasks.inspection.anomaly import score_pixels
from coach_pipeline.tasks.inspection.calibration import PartScores, threshold_for_measure
from coach_pipeline.tasks.options import Goal
from coach_pipeline.tasks.scores import auroc
from coach_runtime.images.masks import encode_mask
from coach_runtime.verdicts.operating_point import (
    AnomalyPrediction,
    ClassPrediction,
    OperatingPoint,
    decide,
)


def split_of(labels, mask=None):
    samples = [
        Sample(n, "", "", "", 10, 10, (Annotation(label, (0, 0, 10, 10), mask=mask),))
        for n, label in enumerate(labels)
    ]
    return SortedSplit(category_ids=[1, 2], samples=samples, classes=["ok", "nok"], good=["ok"])


def test_auroc_is_mann_whitneys_and_its_interval_holds():
    assert auroc([1, 2, 3], [2, 4]).value == stats.mannwhitneyu([2, 4], [1, 2, 3]).statistic / 6
    assert auroc([1, 2, 3], [4, 5, 6]).low < 0.6
    rng, true = np.random.default_rng(0), stats.norm.cdf(2 / 2**0.5)
    draws = [auroc(rng.normal(size=20), rng.normal(2, size=20)) for _ in range(300)]
    assert np.mean([one.low <= true <= one.high for one in draws]) > 0.93


def test_pro_weighs_regions_alike_and_pixel_auroc_weighs_pixels():
    mask = np.zeros((10, 10), bool)
    mask[:3, :3] = mask[8, 8] = True
    heat = np.full((10, 10), 0.5)
    heat[:3, :3], heat[8, 8] = 0.9, 0.1
    scores = score_pixels(split_of([1], encode_mask(mask)), [{"patch_map": heat}])
    assert scores == {"pixel_auroc": pytest.approx(0.9), "pro": pytest.approx(0.5)}


def test_a_goal_moves_a_classifiers_threshold_and_a_missed_one_is_an_objection():
    split = split_of([0, 0, 0, 0, 1, 1, 1, 1])
    predictions = [{"score": s} for s in (0.1, 0.3, 0.35, 0.4, 0.2, 0.7, 0.8, 0.9)]
    for goal, value in (("f1", 0.5), ("recall >= 1", 0.15)):
        chosen = threshold_for_measure(PartScores.of(split, predictions), Goal.parse(goal))
        assert chosen.value == pytest.approx(value)
    (objection,) = PartScores.of(split, predictions).objections(0.5, Goal("recall", 1), "")
    assert "its recall is 0.750" in objection.reason


def test_the_label_agrees_with_the_verdict():
    shares = {"ok": 0.6, "dent": 0.1, "pit": 0.3}
    seen = ClassPrediction(0.4, np.ones((2, 2)), (4, 4), shares, ["ok"])
    results = [decide(seen, OperatingPoint({"nok": threshold})) for threshold in (0.5, 0.3)]
    assert [(one.verdict, one.label) for one in results] == [("ok", "ok"), ("nok", "pit")]


def test_a_classifier_rejects_what_is_unlike_any_good_part_as_unknown():
    heat = np.full((5, 5), 0.2, np.float32)
    heat[1, 3] = 0.4

    def judged(class_score, unknown_score):
        unknown = AnomalyPrediction(unknown_score, heat, (100, 50))
        shares = {"ok": 1 - class_score, "pit": class_score}
        seen = ClassPrediction(class_score, np.ones((2, 2)), (100, 50), shares, ["ok"], unknown)
        return decide(seen, OperatingPoint({"nok": 0.7}, unknown_threshold=0.3))

    results = [judged(0.1, 0.29), judged(0.1, 0.3), judged(0.8, 0.4)]
    assert [one.label for one in results] == ["ok", "unknown", "pit"]
    assert [one.score >= one.threshold for one in results] == [False, True, True]
    line = judged(0.1, 0.4).to_dict()
    (region,) = line["regions"]
    assert (line["verdict"], region["label"], line["probabilities"]["pit"]) == (
        "nok",
        "unknown",
        0.1,
    )
    assert np.mean(np.reshape(region["box"], (2, 2)), axis=0) == pytest.approx([70, 15], abs=1)


def test_a_rejected_part_always_has_a_region_and_a_passed_one_never():
    patches = np.zeros((5, 5), np.float32)
    patches[1, 3] = 0.5

    def judged(score, threshold):
        return decide(
            AnomalyPrediction(score, patches, (100, 50)), OperatingPoint({"nok": threshold})
        )

    (region,) = judged(0.5, 0.5).regions
    assert np.mean(np.reshape(region.box, (2, 2)), axis=0) == pytest.approx([70, 15], abs=1)
    assert len(judged(0.3, 0.4).regions) == 0
    assert judged(float("nan"), 0.4).verdict == "nok"
