"""`coach accept`, with released models of each task."""

import io
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import html
from PIL import Image
from scipy import stats

from coach_pipeline import load_model
from coach_pipeline.acceptance.rates import Rate
from tests.stored import COMPACT, LINE, unpack
from tests.stored.make_line import write_plates
from tests.support.helpers import coach


@given(st.integers(0, 40), st.integers(1, 3000), st.sampled_from([0.001, 0.02, 0.05]))
def test_the_bound_is_clopper_and_pearsons_and_so_many_more_parts_confirm_the_goal(
    count, right, goal
):
    rate = Rate(count, count + right, goal)
    assert rate.upper_bound == pytest.approx(stats.beta.ppf(0.95, count + 1, right), abs=2e-6)
    bounds = [stats.beta.ppf(0.95, count + 1, right + rate.more_parts - less) for less in (0, 1)]
    assert bounds[0] <= goal
    assert not rate.more_parts or bounds[1] > goal


@pytest.fixture
def parts(home, tmp_path):
    unpack(LINE, home)
    write_plates(tmp_path / "parts/good", 25)
    write_plates(tmp_path / "parts/spot", 25)
    for path in sorted(tmp_path.glob("parts/*/*")):
        for trial in (2, 3):
            Image.open(path).save(path.with_name(f"{path.stem}#{trial}.png"))
    return tmp_path / "parts"


def accept(*arguments):
    done = coach("accept", *arguments, "--json")
    return done.exit_code, json.loads(done.stdout)


@pytest.mark.parametrize("name", ["plates", "sorted"])
def test_trials_of_one_part_count_as_one(home, parts, name):
    status, result = accept(name, parts, "--goal=false_rejects <= 20%")
    escapes = result["escapes"]
    assert (status, result["passed"], escapes["count"], escapes["parts"]) == (0, True, 0, 25)
    assert (escapes["upper_bound"], escapes["more_parts"]) == (pytest.approx(0.1129, abs=1e-4), 124)
    assert (result["repeatability"]["rate"], result["trained_on"]) == (1, [])
    text = html.parse(result["report"]).getroot().text_content()
    assert load_model(home / "models" / name / "current").sha256 in text


def test_one_wrong_trial_makes_an_escape_and_copies_are_one_part(parts, tmp_path):
    trick = "<script>=1"
    write_plates(tmp_path / "other/good", 1)
    shutil.move(tmp_path / "other/good/00.jpg", parts / f"spot/{trick}#2.jpg")
    shutil.copy(parts / "spot/03.jpg", parts / f"spot/{trick}.jpg")
    Image.new("L", (64, 64)).save(parts / "good/dark.png")
    status, result = accept("plates", parts, "--out", tmp_path / "report.html")
    counts = [result["escapes"][name] for name in ("count", "parts")]
    assert (status, result["passed"], counts) == (3, False, [1, 25])
    assert result["repeatability"]["count"] == 49
    (dark,) = (part for part in result["parts"] if part["part"] == "good/dark")
    assert (dark["right"], "could not be judged" in result["warnings"][0]) == (False, True)
    page = html.parse(tmp_path / "report.html").getroot()
    assert (page.findall(".//script"), trick in page.text_content()) == ([], True)
    shutil.copy(parts / "spot/04.jpg", parts / "good/twin.jpg")
    assert "as good and as faulty" in coach("accept", "plates", parts).stderr


def test_parts_that_it_was_trained_on_are_named_even_by_an_exported_folder(
    home, parts, tmp_path, monkeypatch
):
    trained = home / "datasets/plates/train/good"
    shutil.copy(trained / "00.jpg", parts / "good/copied.jpg")
    Image.open(trained / "01.jpg").save(saved := io.BytesIO(), "PNG")
    (parts / "good/converted.png").write_bytes(saved.getvalue())
    coach("models", "export", "plates", "--out", tmp_path / "exported")
    monkeypatch.setenv("COACH_HOME", str(tmp_path / "elsewhere"))
    for model in (home / "models/plates/current", tmp_path / "exported"):
        assert accept(model, parts)[1]["trained_on"] == ["good/converted", "good/copied"]


def test_a_detector_is_tested_on_folders_and_an_unknown_rate_does_not_pass(home, tmp_path):
    (registry,) = unpack(COMPACT, home).registries()
    (tmp_path / "parts/in Ordnung").mkdir(parents=True)
    photos = sorted(home.glob(f"datasets/{registry.folder.name}/valid/*.jpg"))
    for photo in photos:
        shutil.copy(photo, tmp_path / "parts/in Ordnung")
    status, result = accept(registry.current, tmp_path / "parts")
    rejected = sum(load_model(registry.current).inspect(photo).verdict != "ok" for photo in photos)
    assert (status, result["false_rejects"]["count"], result["escapes"]["upper_bound"]) == (
        3,
        rejected,
        None,
    )
    assert "Escapes are not known" in result["reasons"][0]


def test_mistakes_name_their_cause(parts):
    (parts / "good").rename(parts / "blue")
    assert "good_classes" in coach("accept", "plates", parts).stderr
    assert accept("plates", parts, "--set=good_classes=blue")[1]["false_rejects"]["parts"] == 25
    (parts / "blue").rename(parts / "good")
    assert coach("accept", "plates", parts, "--goal=f1").exit_code == 2
    assert "no effect" in coach("accept", "plates", parts, "--set=goal=f1").stderr
    shutil.copy(parts / "spot/00.jpg", parts / "unsorted.jpg")
    assert "unsorted.jpg" in coach("accept", "plates", parts).stderr
    (parts / "spot/torn.jpg").write_bytes(b"")
    done = coach("accept", "plates", parts)
    assert (done.exit_code, "torn.jpg" in done.stderr) == (1, True)
