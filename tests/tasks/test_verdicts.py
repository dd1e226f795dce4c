import json
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from coach_pipeline import SettingsError, Summary, load_model
from coach_pipeline.cli.overrides import parse_assignments
from coach_pipeline.contract.labels import SortedImages
from coach_pipeline.home.gate import GateRules, decide
from coach_pipeline.home.settings import Settings
from coach_pipeline.reporting.page import Background
from coach_pipeline.stages.evaluation import conclude
from coach_pipeline.tasks.base import Assessment
from coach_pipeline.tasks.inputs import read_frames
from coach_pipeline.tasks.labelled_parts import LabelledParts, Verdicts
from coach_pipeline.tasks.options import Goal
from coach_pipeline.tasks.rates import add_rates, rates_in
from coach_pipeline.tasks.scores import Mistakes, Scores
from coach_pipeline.tasks.thresholds import Calibration
from coach_runtime.yaml_text import parse_yaml
from tests.stored import LINE, RELEASE, unpack
from tests.support.helpers import coach


def test_goals_and_rules_as_people_write_them():
    for goal in ("Escapes ≤ 0,5 %, false_rejects<=0.05", ["escapes <= .5%", "false_rejects <= 5%"]):
        assert Goal.parse(Settings(goal=goal).goal) == Goal(escapes=0.005, false_rejects=0.05)
    given = parse_assignments(["rules.region=0, 0,9,9", "rules.count.M4.x=4", "rules.ignore=a,b"])
    assert Settings(**given).rules.given == {
        "ignore": ["a", "b"],
        "region": [0, 0, 9, 9],
        "count": {"M4.x": 4},
    }


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rules.region", "[300,100,900,400]"),
        ("rules.ignore", "[smudge, no]"),
        ("rules.limits.pit", "{area: 3, count: 2}"),
        ("rules.regions.face.polygon", "[[100, 80], [500, 80], [300, 400]]"),
        ("rules", "{min_size: 4, count: {screw: 4}}"),
        ("exclude", "[backup, '*.mp4']"),
        ("allow", "[missed_goal]"),
        ("ignore", "[]"),
        ("rename", "{scuff: scratch}"),
    ],
)
def test_a_value_is_read_on_the_command_line_as_the_manual_writes_it_in_yaml(key, value):
    written = value
    for name in reversed(key.split(".")):
        written = f"{{{name}: {written}}}"
    assert Settings(**parse_assignments([f"{key}={value}"])) == Settings(**parse_yaml(written))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"goal": "escapes <= 5"}, "escapes <= 1%"),
        ({"goal": "f1 and recall >= 0.9"}, "only one of"),
        ({"goals": {"pit": "escapes <= 1%"}}, "whole parts"),
        ({"rules": {"region": [0.1, 0.1, 0.9, 0.9]}}, "not as shares"),
        ({"rules": {"region": [50, 50, 20, 20]}}, "left, top, right and bottom"),
        ({"rules": {"min_aera": 1}}, "Did you mean 'min_area'"),
    ],
)
def test_a_bad_goal_or_rule_is_named(settings, words):
    with pytest.raises(SettingsError, match=words):
        Settings(**settings)


def verdicts_of(escapes, faulty, false_rejects, good):
    is_rejected = [*(np.arange(faulty) >= escapes), *(np.arange(good) < false_rejects)]
    parts = np.arange(faulty + good)
    return Verdicts(parts.astype(str).tolist(), parts < faulty, np.array(is_rejected, bool))


def assessed(valid, test=None, goal=None, knows_good_parts=False, calibration=None):
    verdicts = {"valid": valid} | ({"test": test} if test else {})
    assessment = Assessment(Summary(), Scores(overall={"ap": 1}, per_class={}), verdicts=verdicts)
    add_rates(assessment, Settings(goal=goal), knows_good_parts, calibration)
    return assessment


def concluded(assessment):
    decision = decide(assessment, GateRules())
    return conclude(assessment, decision, Background(""), Path(), None).conclusion


@pytest.mark.parametrize(
    ("valid", "test", "goal", "tone", "words"),
    [
        ((0, 100, 0, 100), None, None, "good", "Ship it.\nEscapes: 0.0% (0.0% to 3.7%), 0 of 100"),
        ((8, 100, 0, 100), None, None, "unsure", "no goal says how many it may"),
        ((8, 100, 0, 100), None, "escapes <= 20%", "good", "8.0% (4.1% to 15.0%)"),
        ((0, 100, 0, 100), None, "escapes <= 1%", "unsure", "escapes <= 1%: that takes 381"),
        ((2, 100, 0, 100), None, "escapes <= 1%", "bad", "escapes <= 1%: it passes 2 of 100"),
        ((0, 100, 0, 0), None, "false_rejects <= 5%", "bad", "there are no good parts"),
        ((0, 0, 0, 20), None, None, "unsure", "Escapes: not known"),
        # A miss on test counts too.
        ((0, 50, 0, 50), (3, 50, 0, 50), "escapes <= 1%", "bad", "3 of 50 faulty parts in test"),
        ((0, 0, 0, 20), (0, 50, 0, 50), "escapes <= 10%", "good", "0 of 50 good parts in test"),
        ((1, 50, 0, 50), (0, 0, 0, 50), None, "unsure", "1 of 50 faulty parts in valid"),
        # The limits where no goal names the rate.
        ((25, 100, 15, 100), None, None, "unsure", "25.0%"),
        ((26, 100, 0, 100), None, None, "bad", "over the limit of 25%"),
        ((0, 100, 16, 100), None, "f1", "bad", "over the limit of 15%"),
        ((0, 0, 0, 20), (30, 65, 0, 40), None, "bad", "in test, over the limit of 25%"),
        ((0, 20, 8, 20), (0, 40, 30, 40), None, "bad", "Not yet, because: It rejects 8 of 20"),
        ((1, 1, 0, 20), None, None, "bad", "over the limit of 25%"),
        ((0, 8, 2, 6), None, None, "unsure", "more good parts than the 5% that it aims at"),
        ((0, 8, 0, 20), None, None, "unsure", "With under 15 faulty parts"),
        ((26, 100, 0, 100), None, "escapes <= 40%", "good", "26.0%"),
        ((0, 8, 14, 18), None, "escapes <= 1%", "bad", "rejects 14 of 18"),
        ((0, 20, 20, 20), None, None, "bad", "rejects 20 of 20"),
        ((0, 20, 20, 20), None, "false_rejects <= 50%", "bad", "It rejects all 20 good parts"),
        # With no good parts, there is no line to judge it for.
        ((60, 100, 0, 0), None, None, "unsure", "its false rejects are not known"),
    ],
)
def test_the_rates_lead_and_meet_the_gate(valid, test, goal, tone, words):
    conclusion = concluded(assessed(verdicts_of(*valid), test and verdicts_of(*test), goal))
    assert (conclusion.tone, bool(conclusion.reasons)) == (tone, tone != "good")
    assert (words in str(conclusion), bool(conclusion.next_step)) == (True, True)


@pytest.mark.parametrize(("on_train", "refused"), [((6, 120), False), ((20, 120), True)])
def test_the_limit_on_false_rejects_counts_every_cross_validated_part(on_train, refused):
    calibration = Calibration({}, on_train=Mistakes(*on_train))
    assessment = assessed(verdicts_of(0, 0, 6, 30), None, None, True, calibration)
    assert bool(assessment.objections) == refused


@pytest.mark.parametrize("goal", [None, "false_rejects <= 10%"])
def test_the_good_parts_that_coach_held_out_are_never_called_too_few(goal):
    calibration = Calibration({}, on_train=Mistakes(0, 48))
    assert (
        concluded(assessed(verdicts_of(0, 20, 0, 12), None, goal, True, calibration)).tone == "good"
    )


def test_a_good_part_on_a_bad_frame_is_a_false_reject_with_its_reason(home):
    stored = unpack(LINE, home)
    model = load_model(stored.registry("sorted").current)
    (run,) = stored.all_runs("sorted")
    valid = SortedImages.read(run.folder / "dataset.json").splits["valid"]
    sample = next(one for one in valid.samples if not valid.is_faulty(one))
    with Image.open(home / "datasets/sorted" / sample.file_name) as image:
        frames = [image.convert("RGB"), image.convert("RGB").resize((64, 900))]
    predictions = [model.predict(frame) for frame in frames]
    parts = LabelledParts([sample] * 2, np.zeros(2, bool), predictions)
    assessment = assessed(parts.verdicts(model.operating_point), knows_good_parts=True)
    assert assessment.summary.values["false_reject_rate"] == 0.5
    assert f"such as {sample.file_name}: The frame has the wrong size" in assessment.findings[0]


def test_each_rate_is_tests_where_that_has_such_parts():
    metrics = {"escape_rate": 0.0, "false_reject_rate": 0.1, "test_escape_rate": 0.2}
    assert rates_in(metrics) == {"escapes": 0.2, "false_rejects": 0.1}
    assert rates_in({"ap": 0.5}) == {"escapes": None, "false_rejects": None}


def test_every_frame_of_a_video_gets_a_line(home, tmp_path):
    stored = unpack(RELEASE, home)
    photo = Image.open(min(stored.datasets.glob("parts/valid/*.jpg")))
    with av.open(whole := tmp_path / "belt.avi", "w") as video:
        stream = video.add_stream("png", 10, width=photo.width, height=photo.height)
        stream.pix_fmt = "rgb24"
        for image in (photo, Image.new("RGB", photo.size), photo, None):
            video.mux(stream.encode(image and av.VideoFrame.from_image(image)))
    (torn := tmp_path / "torn.avi").write_bytes(whole.read_bytes()[: whole.stat().st_size // 3])
    (playlist := tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile belt.avi\n")
    current = stored.registry("parts").current
    done = coach("predict", current, whole, photo.filename, playlist, torn, "--format=verdicts")
    lines = list(map(json.loads, done.stdout.splitlines()))
    assert [(one.get("frame"), one.get("seconds"), one["verdict"]) for one in lines[:5]] == [
        (0, 0, "nok"),
        (1, 0.1, "error"),
        (2, 0.2, "nok"),
        (None, None, "nok"),
        (None, None, "error"),
    ]
    assert lines[0]["detections"] == lines[3]["detections"]
    assert (lines[-1]["file"], lines[-1]["verdict"], done.exit_code) == (str(torn), "error", 1)
    done = coach("predict", current, whole, playlist, "--draw", tmp_path / "drawn")
    names = [image["file_name"] for image in json.loads(done.stdout)["images"]]
    assert names == [f"belt.avi#00000{n}" for n in range(3)]
    assert (len(list(tmp_path.glob("drawn/*"))), "list.mp4" in done.stderr) == (3, True)


def test_a_dropped_frame_is_no_damage(tmp_path):
    with av.open(tmp_path / "a.avi", "w") as video:
        stream = video.add_stream("mjpeg", 10, width=32, height=32, pix_fmt="yuvj420p")
        for number in (0, 1, 3, 4):
            frame = av.VideoFrame.from_image(Image.effect_noise((32, 32), 50))
            frame.pts = number
            video.mux(stream.encode(frame))
    with av.open(tmp_path / "a.avi") as video:
        assert video.streams.video[0].frames == 5
    assert [seconds for _, seconds in read_frames(tmp_path / "a.avi")] == [0, 0.1, 0.3, 0.4]
