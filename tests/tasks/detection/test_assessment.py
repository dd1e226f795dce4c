"""Intervals, thresholds, mistakes and the report's page, on predictions whose truth is known."""

import csv
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect

from benchmarks.browser import chromium
from benchmarks.intervals import coverage, simulate
from coach_pipeline.contract.average_precision import Matches, average_precision
from coach_pipeline.contract.labels import Annotation, Sample, Split
from coach_pipeline.reporting.conclusion import Conclusion
from coach_pipeline.reporting.page import Background, render
from coach_pipeline.tasks.detection import mistakes
from coach_pipeline.tasks.detection.metrics import score_detections
from coach_pipeline.tasks.detection.report import sections, suspects_csv
from coach_pipeline.tasks.detection.split_results import SplitResults
from coach_pipeline.tasks.detection.thresholds import Curve, Threshold, choose, detected_parts
from coach_pipeline.tasks.detection.unrelated_prompts import PromptCheck, UnrelatedScores
from coach_pipeline.tasks.options import EvaluationOptions, Goal
from coach_runtime.storage import file_sha256
from coach_runtime.verdicts.operating_point import OperatingPoint
from coach_runtime.verdicts.rules import Rules
from tests.tasks.detection.test_metrics import random_case

NAMES = ["<img src=x onerror=alert(1)>", "=1+1", "</script>**b**"]


def result(image, label, box, score):
    return {"image_id": image, "category_id": label, "bbox": list(box), "score": score}


def point_of(results):
    values = (threshold.value for threshold in results.thresholds)
    return OperatingPoint(dict(zip(results.classes, values, strict=True)))


def split_of(*images, classes=2):
    samples = [
        Sample(n, f"={n}<b>.jpg", "", "", 640, 480, tuple(Annotation(*one) for one in objects))
        for n, objects in enumerate(images)
    ]
    return Split(category_ids=list(range(classes)), samples=samples)


def assess(split, results, threshold=0.5, **rivals):
    split.classes = NAMES[: len(split.category_ids)]
    others = {name: Matches(split, theirs) for name, theirs in rivals.items()}
    thresholds = [Threshold(threshold, "Given.")] * len(split.classes)
    return SplitResults(split, Matches(split, results), thresholds, others)


@pytest.fixture
def page_of(tmp_path):
    """Every sample gets one noisy photograph, which is as large as a JPEG gets."""
    noise = np.random.default_rng(0).integers(0, 255, (480, 640, 3), np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "noise.jpg")

    def page_of(split, results, **rivals):
        file = {"path": str(path), "sha256": file_sha256(path)}
        split.samples = [replace(sample, **file) for sample in split.samples]
        assessment = assess(split, results, **rivals)
        scores, verdict = (
            score_detections(split, results),
            Conclusion("good", notes=assessment.findings()),
        )
        shown = sections(
            assessment, detected_parts(split, results, Rules()), point_of(assessment), None, []
        )
        return assessment, render(Background(NAMES[0]), verdict, scores, shown)

    return page_of


@pytest.mark.parametrize("seed", range(5))
def test_a_weight_is_the_same_as_repeating_the_image(seed):
    split, results = random_case(seed)
    results = [r | {"score": r["score"] + n * 1e-6} for n, r in enumerate(results)]
    weights = np.random.default_rng(seed).integers(0, 4, (1, 6), np.int32)
    copies = [
        (s, 10 * s.id + n)
        for s, times in zip(split.samples, weights[0], strict=True)
        for n in range(times)
    ]
    repeated = Split(
        category_ids=split.category_ids, samples=[replace(s, id=id_) for s, id_ in copies]
    )
    again = [r | {"image_id": id_} for s, id_ in copies for r in results if r["image_id"] == s.id]
    weighed = np.nanmean(Matches(split, results).precision(weights))
    assert weighed == pytest.approx(average_precision(repeated, again)[0].ap, abs=1e-12)


def test_the_intervals_hold_the_truth_about_as_often_as_they_say():
    (held,) = coverage([40], trials=100, resamples=60, population=4000)
    assert all(0.88 <= share < 1 for share in held), held


def test_a_lead_is_believed_only_with_enough_images():
    split, (better, worse) = simulate(0, 200)
    assert not list(assess(split, better, a=worse).doubts())
    sentences = assess(split, worse, a=[], b=better).findings()
    assert sentences[:2] == ["It is worse than b.", "It is better than a."]
    split, (better, worse) = simulate(0, 5)
    few = assess(split, better, a=worse)
    assert few.findings()[0] == "The validation set is too small to tell it from a."
    assert "under 30 images" in next(few.doubts()).reason


def objections(objects, found, score=0.9, false_alarms=0, **options):
    """The first class is always found. Of the second's objects, only some are."""
    box = (10, 10, 50, 50)
    split = split_of([(0, box)], *[[(1, box)]] * objects)
    results = [result(0, 0, box, 0.9), *(result(1 + n, 1, box, score) for n in range(found))]
    results += [result(0, 1, box, 0.99)] * false_alarms
    return [
        (o.kind, o.reason) for o in assess(split, results).objections(EvaluationOptions(**options))
    ]


def test_a_class_that_is_never_found_is_named_once_there_are_enough_objects_to_tell():
    assert objections(28, 0) == [("missed_class", "It never finds =1+1: none of 28 objects.")]
    assert objections(28, 28, score=0.4) == objections(28, 0)  # All are under the threshold.
    assert "but for 1 by chance among 90 false" in objections(28, 1, false_alarms=90)[0][1]
    assert objections(4, 0) == objections(28, 1) == []


def test_a_goal_is_judged_at_the_stored_threshold():
    ((kind, reason),) = objections(10, 8, goals={"=1+1": "recall >= 0.9"})
    assert (kind, "for =1+1: its recall is 0.800 (0.490 to 0.943)" in reason) == (
        "missed_goal",
        True,
    )
    assert objections(10, 9, goal="recall >= 0.9") == objections(0, 0, goal="recall >= 0.9") == []
    assert "is not measurable" in objections(0, 0, goals={"=1+1": "recall >= 0.9"})[0][1]
    assert "precision is 0.500" in objections(5, 5, false_alarms=5, goal="precision >= 0.9")[0][1]


def test_perfect_predictions_of_1000_objects_score_1():
    boxes = [(16 * (n % 40), 16 * (n // 40), 9, 9) for n in range(1000)]
    split = split_of([(0, box) for box in boxes])
    results = [result(0, 0, box, 0.9) for box in boxes]
    assert (split.detection_limit, average_precision(split, results)[0].ap) == (2000, 1)


def test_a_limit_that_cuts_above_a_threshold_is_said():
    split, results = split_of([(0, (1, 1, 9, 9))]), [result(0, 0, (1, 1, 9, 9), 0.9)] * 100
    assert "limit of 100 scored" in str([*assess(split, results).doubts()])
    assert "limit" not in str([*assess(split, results, threshold=0.95).doubts()])


@pytest.mark.parametrize(
    ("goal", "least", "most", "is_met"),
    [
        ("f1", 0.2, 0.4, True),
        ("recall >= 0.5", 0.7, 0.8, True),
        ("Recall ≥ 75 %", 0.2, 0.4, True),
        ("precision>=1", 0.7, 0.8, True),
        ("recall >= 0,98", 0.2, 0.4, False),
    ],
)
def test_a_threshold_meets_its_goal_or_says_that_it_cannot(goal, least, most, is_met):
    boxes = [(100 * n, 0, 50, 50) for n in range(6)]
    split = split_of([(0, box) for box in boxes[:4]])
    scores = {0: 0.9, 1: 0.8, 4: 0.7, 2: 0.4, 5: 0.2}
    curve = Curve(Matches(split, [result(0, 0, boxes[n], s) for n, s in scores.items()]), 0)
    choice = choose(curve, Goal.parse(goal))
    assert choice.value == pytest.approx((least + most) / 2, abs=0.002)
    assert ("cannot be met: the most is 0.750" not in choice.reason) == is_met


@given(
    st.lists(
        st.sampled_from(
            ["recall", "f1", "escapes", "<=", " and ", ",", ">=", " ", "0", "9", ".", "%", "٣", "e"]
        )
    )
)
def test_any_text_is_a_goal_or_is_refused(words):
    try:
        goal = Goal.parse("".join(words))
    except ValueError:
        return
    assert goal.measure == "f1" or 0 < goal.least <= 1
    assert 0 <= (goal.escapes or 0) < 1


def test_each_kind_of_mistake_is_counted_once():
    found, missed, confused, loose, stray = ((100 * n, 0, 50, 50) for n in range(5))
    split = split_of(
        [(0, found), (0, (100, 0, 9, 9)), (0, confused), (1, loose)], [], [], [(0, missed)]
    )
    guesses = [(0, found), (0, found), (1, confused), (1, (320, 0, 50, 50))]
    results = [
        *(result(0, *guess, 0.9) for guess in guesses),
        result(1, 0, stray, 0.5),
        result(3, 0, missed, 0.49),
    ]
    assessment = assess(split, results)
    assert {
        (size, mistakes.KINDS[kind]): n for (size, kind), n in assessment.tally.by_size.items()
    } == {
        ("medium", "right"): 1,
        ("small", "miss"): 1,
        ("medium", "miss"): 1,
        ("medium", "false alarm"): 2,
        ("medium", "wrong class"): 1,
        ("medium", "loose box"): 1,
    }
    assert assessment.tally.confusion == {
        (0, 0): 1,
        (0, None): 2,
        (None, 0): 2,
        (0, 1): 1,
        (1, 1): 1,
    }
    verdicts = detected_parts(split, results, Rules()).verdicts(point_of(assessment))
    assert [one.rate for one in verdicts.mistakes().values()] == [0.5, 0.5]


def test_a_deleted_and_a_swapped_label_head_the_suspects_and_stay_text_in_csv():
    box = (10, 10, 50, 50)
    split = split_of([], [(1, box)], *[[(0, box)]] * 20)
    results = [result(n, 0, box, 0.9 - n / 100) for n in range(22)]
    rows = list(csv.DictReader(io.StringIO(suspects_csv(assess(split, results)))))
    assert [(r["kind"], r["file_name"], r["labelled"]) for r in rows] == [
        ("wrong class", "'=1<b>.jpg", "'=1+1"),
        ("no label", "'=0<b>.jpg", ""),
    ]


@pytest.mark.parametrize(("score", "unlabelled"), [(0.4, 1), (0.9, 30)])
def test_a_doubtful_or_mostly_wrong_model_suspects_no_label(score, unlabelled):
    box = (10, 10, 50, 50)
    split = split_of(*[[(0, box)]] * 20, *[[]] * unlabelled)
    results = [result(n, 0, box, 0.6 if n < 15 else score) for n in range(20 + unlabelled)]
    assert len(suspects_csv(assess(split, results)).splitlines()) == 1


def test_one_unrelated_answer_in_fifty_images_is_the_most_allowed():
    def listening(fired):
        scores = [[0.1, 0.3]] * fired + [[0.1, 0.1]] * (50 - fired)
        return PromptCheck(UnrelatedScores(prompts=["car", "dog"], scores=scores), 0.3)

    assert [listening(n).passed for n in (1, 2)] == [True, False]
    assert listening(2).images_by_prompt == {"car": 0, "dog": 2}


@pytest.mark.parametrize(
    ("split", "results", "words"),
    [
        (split_of([(0, (1, 1, 9, 9))], [(1, (1, 1, 9, 9))]), [], "It scores AP 0.000"),
        (split_of([], []), [result(0, 0, (1, 1, 9, 9), 0.9)], "quality is not measurable"),
        (split_of([(0, (1, 1, 9, 9))]), [result(0, 0, (1, 1, 9, 9), 0.9)], "on 1 image."),
    ],
)
def test_too_little_to_measure_gives_an_honest_page(page_of, split, results, words):
    text = re.sub(
        r"(?s)<(script|style).*?</\1>|data:[^\"]*", "", page_of(split, results, base=[])[1]
    )
    assert words in text
    assert not re.search(r"(?i)\bnan\b|-1\.0|>None<", text)


def test_the_page_for_5000_images_is_under_10_mb(page_of, monkeypatch):
    monkeypatch.setattr("coach_pipeline.tasks.detection.metrics.resample.__defaults__", (10,))
    split, (results, _) = simulate(0, 5000, guesses=10)
    assert len(page_of(split, results)[1].encode()) < 10**7


@pytest.mark.browser
def test_the_page_works_offline_and_keeps_names_as_text(page_of, tmp_path, monkeypatch):
    monkeypatch.setattr("coach_pipeline.tasks.detection.report._GALLERY_BYTES", 10**8)
    split, (results, worse) = simulate(1, 40)
    assessment, text = page_of(split, results, base=worse)
    (tmp_path / "report.html").write_text(text, encoding="utf-8")

    def counts(threshold):
        curve, step = assessment.curves[0], round(1000 * threshold)
        return f"{curve.right[step]} of {curve.objects} found, and {curve.wrong[step]} wrong"

    def images_that_miss(threshold):
        tally = mistakes.tally(assessment.analysis, [threshold, 0.5, 0.5])
        return re.compile(f"^{sum(bool(m[mistakes.MISS, 0]) for m in tally.mistakes)} of the 40")

    with chromium() as browser:
        page = browser.new_page(
            offline=True, viewport={"width": 375, "height": 800}, has_touch=True
        )
        trouble = []
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda what: trouble.append(str(what)))
        page.goto((tmp_path / "report.html").as_uri())
        expect(page.locator("#classes strong")).to_have_text(NAMES)
        page.locator("#class-filter").select_option(label=NAMES[0])
        page.locator("#kind-filter").select_option(label="miss")
        pictures = []
        for threshold in (0.5, 0.9):
            page.get_by_role("slider").first.fill(str(round(1000 * threshold)))
            expect(page.locator(".counts").first).to_have_text(counts(threshold))
            expect(page.locator("#gallery-count")).to_have_text(images_that_miss(threshold))
            pictures.append(page.locator("#gallery").inner_html())
        assert pictures[0] != pictures[1]
        (label := page.locator("#gallery rect").first).scroll_into_view_if_needed()
        box = label.bounding_box()
        page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(page.locator(".chosen").first).to_contain_text("label: ")
        assert page.evaluate(
            "[...document.querySelectorAll('.stacks td')]"
            ".every(cell => cell.getBoundingClientRect().right <= 375)"
        )
        page.get_by_role("button", name="Back to the stored ones").click()
        verdicts = detected_parts(split, results, Rules()).verdicts(point_of(assessment))
        expect(page.locator("#passed")).to_have_text(
            "{} of {}".format(*verdicts.mistakes()["escapes"])
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert not trouble
