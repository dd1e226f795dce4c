import json

import av
import numpy as np
import pytest
from PIL import Image

from coach_pipeline import SettingsError, Summary
from coach_pipeline.cli.overrides import parse_assignments
from coach_pipeline.home.settings import Settings
from coach_pipeline.tasks.base import Assessment
from coach_pipeline.tasks.detection.parts import DetectedParts
from coach_pipeline.tasks.options import Goal
from coach_pipeline.tasks.scores import Scores, Threshold
from coach_pipeline.tasks.verdicts import Verdicts, lead_with_verdicts
from coach_pipeline.verdicts.rules import Rules
from tests.stored import RELEASE, unpack
from tests.support.helpers import coach
from tests.tasks.detection.test_assessment import result, split_of

BOX = (0, 0, 50, 50)


def test_goals_and_rules_as_people_write_them():
    for goal in ("Escapes ≤ 0,5 %, false_rejects<=0.05", ["escapes <= .5%", "false_rejects <= 5%"]):
        assert Goal.parse(Settings(goal=goal).goal) == Goal(escapes=0.005, false_rejects=0.05)
    given = parse_assignments(["rules.region=0, 0,9,9", "rules.count.M4.x=4", "rules.ignore=a,b"])
    assert Settings(**given).rules.as_fields()["rules"] == {
        "ignore": ["a", "b"],
        "region": [0, 0, 9, 9],
        "count": {"M4.x": 4},
    }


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


@pytest.mark.parametrize(
    ("escapes", "good", "goal", "outcome", "words"),
    [
        (0, 100, "f1", "sure", "It passes 0.0% (0.0% to 3.7%) of 100 faulty parts, and rejects"),
        (8, 100, "f1", "unsure", "It passes 8.0% (4.1% to 15.0%) of 100 faulty"),
        (8, 100, "escapes <= 20%", "sure", "8.0%"),
        (0, 100, "escapes <= 1%", "unsure", "cannot confirm escapes <= 1%: that takes 381"),
        (2, 100, "escapes <= 1%", "refused", "misses the goal escapes <= 1%: it passes 2.0%"),
        (0, 0, "false_rejects <= 5%", "refused", "there are no good parts"),
    ],
)
def test_the_rates_lead_and_meet_the_gate(escapes, good, goal, outcome, words):
    parts = np.arange(100 + good)
    verdicts = Verdicts(parts < 100, (escapes <= parts) & (parts < 100))
    assessment = Assessment(Summary(), Scores.of(Summary()), findings=["It is better."])
    lead_with_verdicts(assessment, verdicts, None, Goal.parse(goal))
    state = "refused" if assessment.objections else "sure" if assessment.is_sure else "unsure"
    assert (state, assessment.findings[0].startswith("It passes")) == (outcome, True)
    assert words in " ".join([*assessment.findings, *(o.reason for o in assessment.objections)])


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
    split = split_of([(0, BOX)], [(0, (0, 0, 5, 5))], [], [], classes=1)
    split.classes = ["pit"]
    results = [result(image, 0, BOX, score) for image, score in enumerate((0.8, 0.2, 0.6, 0.1))]
    (moved,) = DetectedParts(split, results, rules).meeting(Goal.parse(goal), [Threshold(0.5, "")])
    assert least <= moved.value <= most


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
