"""The default rule, on scores whose true spread is known."""

import numpy as np
import pytest
from scipy import stats

from coach_pipeline.contract.cross_validation import CrossValidation, look_faulty
from coach_pipeline.tasks.detection.thresholds import calibrate_parts, detected_parts
from coach_pipeline.tasks.inspection.calibration import cross_validated
from coach_pipeline.tasks.labelled_parts import MeasuredFrame
from coach_pipeline.tasks.options import EvaluationOptions
from coach_pipeline.tasks.scores import Threshold
from coach_pipeline.tasks.thresholds import default_threshold, expected_false_rejects
from coach_runtime.verdicts.operating_point import OperatingPoint
from coach_runtime.verdicts.rules import Rules
from tests.stored import FORMATS, LINE, unpack
from tests.tasks.detection.test_assessment import result, split_of

GOOD = stats.lognorm(0.08, scale=0.25)
BOX = (0, 0, 50, 50)


def draws(count, times=300):
    return GOOD.rvs((times, count), random_state=0)


@pytest.mark.parametrize("are_distances", [False, True])
@pytest.mark.parametrize(("count", "rate"), [(14, 0.05), (40, 0.05), (200, 0.05), (200, 0.01)])
def test_new_good_parts_are_rejected_about_as_often_as_wanted(count, rate, are_distances):
    rates, kept = [], []
    for good in draws(count):
        value = default_threshold(good, [], rate, are_distances=are_distances).value
        rates.append(GOOD.sf(value))
        kept.append(rates[-1] <= expected_false_rejects(good, value, count, 0).high)
    assert rate / 2 < np.mean(rates) < 1.5 * rate
    assert np.mean(kept) >= 0.95


@pytest.mark.parametrize("count", [6, 18, 160])
def test_the_highest_score_has_no_say(count):
    good = np.sort(draws(count, 1)[0])
    odd = np.append(good[:-1], 0.9)
    assert default_threshold(odd, [], 0.05) == default_threshold(good, [], 0.05)


def test_faint_defects_among_the_good_parts_hardly_raise_it():
    good = draws(200, 1)[0]
    mixed = np.append(good, np.linspace(0.31, 0.4, 20))
    clean, trusting = (default_threshold(one, [], 0.05).value for one in (good, mixed))
    bounded = default_threshold(mixed, [], 0.05, are_distances=True).value
    assert bounded - clean < (trusting - clean) / 2


def test_it_goes_between_parts_that_lie_well_apart():
    good, faulty = draws(60, 1)[0], np.linspace(0.6, 0.7, 20)
    assert good.max() + 0.05 < default_threshold(good, faulty, 0.05).value < 0.55
    assert default_threshold(good, faulty, 0.05, preferred=0.5).value == 0.5


@pytest.mark.parametrize("faulty", [[0.9], [0.27, *np.linspace(0.6, 0.7, 20)]])
def test_one_gross_defect_does_not_raise_it_and_one_escape_brings_it_back(faulty):
    good = draws(60, 1)[0]
    assert default_threshold(good, faulty, 0.05) == default_threshold(good, [], 0.05)


def test_the_bound_allows_for_near_duplicates_and_for_images_that_were_left_out():
    good = draws(200, 1)[0]
    plain, repeated, doubtful = (
        expected_false_rejects(good, 0.29, *more).high for more in ((200, 0), (20, 0), (200, 10))
    )
    assert plain + 0.04 < min(repeated, doubtful)


def test_good_parts_look_faulty_only_while_they_are_few():
    faulty = [0.7, 0.8, 0.9]
    assert look_faulty([0.1] * 19 + [0.95], faulty).tolist() == [False] * 19 + [True]
    assert not look_faulty([0.1] * 15 + [0.95] * 5, faulty).any()


def calibrated(good, faulty, rules=None, small=0, **options):
    """A detector whose objects are best found at 0.5. The last `small` defects are tiny."""
    labels = [[(0, BOX)]] * (len(faulty) - small) + [[(0, (0, 0, 5, 5))]] * small
    split = split_of(*labels, *[[]] * len(good), classes=1)
    split.classes, rules = ["pit"], rules or Rules()
    results = [result(image, 0, BOX, score) for image, score in enumerate([*faulty, *good])]
    parts, point = detected_parts(split, results, rules), OperatingPoint({}, rules)
    return calibrate_parts(parts, point, {"pit": Threshold(0.5, "")}, EvaluationOptions(**options))


@pytest.mark.parametrize(
    ("good", "options", "least", "most"),
    [
        (np.linspace(0.05, 0.25, 40), {}, 0.24, 0.25),
        (np.linspace(0.05, 0.25, 40), {"goal": "false_rejects <= 50%"}, 0.14, 0.16),
        (np.linspace(0.05, 0.25, 40), {"goal": "escapes <= 0%"}, 0.19, 0.2),
        (np.linspace(0.05, 0.25, 40), {"goal": "f1"}, 0.5, 0.5),
        (np.linspace(0.05, 0.25, 40), {"goals": {"pit": "f1"}}, 0.5, 0.5),
        ([], {}, 0.5, 0.5),
    ],
)
def test_a_detectors_thresholds_follow_the_rule_for_parts(good, options, least, most):
    chosen = calibrated(good, [0.2, 0.3, 0.4, 0.7, 0.8, 0.9], **options)
    assert least <= chosen.thresholds["pit"].value <= most


@pytest.mark.parametrize(("odd_parts", "by_class"), [(0, 10), (2, 8), (4, 6), (20, 6)])
def test_the_classes_get_the_false_rejects_that_unknown_defects_leave(odd_parts, by_class):
    good = np.linspace(0.05, 0.25, 199)
    split = split_of(*[[]] * len(good), classes=1)
    split.classes = ["pit"]
    results = [result(image, 0, BOX, score) for image, score in enumerate(good)]
    maps = np.full((len(good), 4, 4), 0.2, np.float32)
    maps[:odd_parts] = 0.9
    frames = [MeasuredFrame(None, one) for one in maps]
    parts = detected_parts(split, results, Rules(), frames)
    held_out = np.linspace(0.2, 0.4, 99).tolist()
    chosen = calibrate_parts(
        parts, OperatingPoint({}), {"pit": Threshold(0.5, "")}, EvaluationOptions(), held_out
    )
    assert chosen.unknown_threshold == pytest.approx(held_out[-2], abs=1e-3)
    assert (good > chosen.thresholds["pit"].value).sum() == pytest.approx(by_class - 0.5, abs=0.5)
    assert chosen.expected_false_rejects.value * 199 == pytest.approx(odd_parts + by_class, abs=1.1)


def test_a_detector_leaves_unlabelled_defects_out_of_its_threshold():
    chosen = calibrated([*np.linspace(0.05, 0.25, 38), 0.95, 0.96], [0.2, 0.3, 0.4, 0.7, 0.8, 0.9])
    assert (len(chosen.look_faulty), chosen.thresholds["pit"].value < 0.26) == (2, True)


@pytest.mark.parametrize(
    ("goal", "rules", "least", "most"),
    [
        ("escapes <= 0%", Rules(), 0.1, 0.2),
        ("escapes <= 0%", Rules(min_size=10), 0.5, 0.5),
        ("false_rejects <= 0%", Rules(), 0.6, 0.8),
        ("escapes <= 0% and false_rejects <= 0%", Rules(), 0.5, 0.5),
    ],
)
def test_thresholds_move_as_little_as_meets_the_goal(goal, rules, least, most):
    chosen = calibrated([0.6, 0.1], [0.8, 0.2], rules, small=1, goal=goal)
    assert least <= chosen.thresholds["pit"].value <= most


def test_a_stored_cross_validation_opens_and_a_run_from_before_it_has_none(home):
    (run,) = unpack(LINE, home).all_runs("plates")
    assert cross_validated(run.folder) == []
    images = CrossValidation.read(FORMATS / "cross-validation-1.json").images
    assert (images[1].split, images[1].row, round(images[1].score, 3)) == ("train", 1, 0.163)
