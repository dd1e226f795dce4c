"""Rules from a coach.yaml: the target, masks, `coach check`, and a model that carries them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from coach_pipeline import SettingsError, load_model
from coach_pipeline.cli.overrides import parse_assignments
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import Layer, merge_settings
from coach_pipeline.tasks.rules.fields import as_fields
from coach_pipeline.tasks.rules.settings import RuleSettings
from coach_runtime.verdicts.rules import Rules
from tests.support.helpers import answer, coach, read_json
from tests.support.washers import SIZE, pose_of, washer


def photo_of(draw):
    large = Image.new("L", (1600, 1200), 220)
    draw(ImageDraw.Draw(large))
    return large.resize(SIZE, Image.Resampling.BOX).filter(ImageFilter.GaussianBlur(1))


def coin(pen):
    pen.ellipse((400, 200, 1199, 999), fill=40)
    pen.ellipse((700, 500, 900, 700), fill=220)


def scale_of(photo, tmp_path):
    photo.save(tmp_path / "target.jpg", quality=85)
    target = {"image": str(tmp_path / "target.jpg"), "size": "2 cm"}
    return as_fields(RuleSettings(target=target))["rules"]["mm_per_pixel"]


def test_the_scale_comes_from_a_disc_or_a_square(tmp_path):
    square = photo_of(lambda pen: pen.regular_polygon((800, 600, 400 * 2**0.5), 4, 20, fill=30))
    for photo in (photo_of(coin), ImageOps.invert(photo_of(coin)), square):
        assert scale_of(photo, tmp_path) == pytest.approx(0.1, rel=0.004)


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda pen: None, "nothing of 40 pixels"),
        (lambda pen: pen.ellipse((400, 200, 1200, 900), fill=40), "no disc or square"),
        (lambda pen: pen.regular_polygon((800, 600, 400), 3, fill=40), "no disc or square"),
        (lambda pen: pen.ellipse((-50, 200, 750, 1000), fill=40), "touches the edge"),
    ],
)
def test_another_photo_gives_no_scale(tmp_path, draw, words):
    with pytest.raises(SettingsError, match=rf"target\.jpg.*{words}"):
        scale_of(photo_of(draw), tmp_path)


def test_a_mask_is_the_same_however_it_was_saved(tmp_path):
    painted = np.zeros((48, 64), bool)
    painted[8:24, 16:40] = True
    levels = painted.astype(np.uint8)
    saved = {
        "bits.png": Image.fromarray(painted),
        "ones.png": Image.fromarray(levels),
        "deep.png": Image.fromarray(levels.astype(np.uint16)),
        "red.jpg": Image.fromarray(levels[..., None] * np.uint8([255, 0, 0])),
        "layer.png": Image.fromarray(levels[..., None] * np.uint8([0, 0, 0, 90])),
        "opaque.png": Image.fromarray(levels * 255).convert("RGBA"),
    }
    for name, image in saved.items():
        image.save(tmp_path / name)
        fields = as_fields(RuleSettings(regions={"face": {"mask": str(tmp_path / name)}}))
        assert (Rules.parse(fields).places[0].shape.painted == painted).all(), name


def test_one_limit_on_the_command_line_leaves_the_others():
    own = {"rules": {"limits": {"pit": {"area": 9, "count": 2}, "dent": {"length": 4}}}}
    given = parse_assignments(["rules.limits.pit.area=0,5mm2", "rules.region=[300,100,900,400]"])
    assert merge_settings([Layer("", own), Layer("", given)]).rules.given == {
        "region": [300, 100, 900, 400],
        "limits": {"pit": {"area": "0.5 mm2", "count": 2}, "dent": {"length": 4}},
    }


@pytest.fixture
def washers(tmp_path):
    folder = tmp_path / "washers"
    (folder / "good").mkdir(parents=True)
    for number in range(12):
        washer(pose_of(30 * number, 3 * number)).save(folder / "good" / f"{number}.png")
    (folder / "setup").mkdir()
    washer().save(folder / "setup/reference.png")
    Image.new("L", SIZE, 90).save(tmp_path / "plain.png")
    Image.new("L", (40, 30), 255).save(tmp_path / "small.png")
    Image.linear_gradient("L").save(tmp_path / "photo.png")
    return folder


def check(folder, rules):
    (folder / "coach.yaml").write_text(json.dumps({"rules": rules, "exclude": ["setup"]}))
    return coach("check", folder, "--json")


def test_the_check_draws_the_regions_where_each_part_lies(washers):
    rules = {"reference": "setup/reference.png", "regions": {"tab": {"box": [235, 135, 275, 165]}}}
    (washers / "coach.yaml").write_text(json.dumps({"rules": rules}))
    result = answer("check", washers)
    assert result["classes"] == ["good"]
    (drawn,) = result["drawn"]
    colours = np.asarray(Image.open(drawn).convert("HSV"))[..., 1] > 25
    rows, columns = (side // 2 for side in colours.shape)
    pictures = (colours[y : y + rows, x : x + columns] for y in (0, rows) for x in (0, columns))
    places = {tuple(np.median(np.argwhere(one), axis=0) // 40) for one in pictures}
    assert len(places) == 4


TAB = {"tab": {"box": [235, 135, 275, 165]}}


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"min_area": "0.5 mm2"}, "0.5 mm2 needs a scale"),
        ({"min_area": "0.5 mm", "mm_per_pixel": 1}, "give an area, such as 0.5 mm2"),
        ({"min_size": "1,200 mm", "mm_per_pixel": 1}, "thousands or decimals"),
        ({"mm_per_pixel": 1, "limits": {"anomaly": {"length": 3}}}, "millimetres or in pixels"),
        ({"limits": {"pit": {"length": 3}}}, "pit"),
        ({"limits": {"anomaly": {"lenght": 3}}}, "Did you mean 'length'"),
        ({"limits": {"anomaly": {}}}, "count: 0"),
        ({"region": [500, 0, 600, 50]}, "lies outside this frame of 400 x 300"),
        ({"regions": {"a": {"ring": [9, 9, 8, 4]}}}, "inner and outer radius"),
        ({"regions": {"a": {"polygon": [[0, 0], [5, 5], [9, 9]]}}}, "covers no pixel"),
        ({"regions": {"a": {"mask": "../small.png"}}}, "mask of 40 x 30"),
        ({"regions": {"a": {"mask": "../photo.png"}}}, "photo.png is no mask"),
        ({"regions": {"a": {"mask": "lost.png"}}}, "lost.png"),
        ({"reference": "setup/reference.png"}, "give a region too"),
        ({"reference": "../plain.png", "regions": TAB}, "cannot be located in 12 of 12"),
        ({"reference": "../photo.png", "regions": TAB}, "has 256 x 256 pixels"),
    ],
)
def test_the_check_refuses_a_rule_that_cannot_apply(washers, rules, words):
    done = check(washers, rules)
    assert (done.exit_code, words in done.output) == (1, True), done.output


@pytest.mark.parametrize("rules", [{"regions": TAB}, {"mm_per_pixel": 0.1, "min_size": "1 mm"}])
@pytest.mark.parametrize(
    ("sizes", "is_refused"),
    [
        ([(545, 420)] * 2, True),
        ([(400, 600)] * 3, False),  # A line scan.
        ([(404, 302)] * 3, False),
        ([(480, 360), (520, 390), (360, 280)], False),  # Crops.
    ],
)
def test_regions_and_a_scale_need_one_resolution(washers, rules, sizes, is_refused):
    for number, size in enumerate(sizes):
        path = washers / "good" / f"{number}.png"
        Image.open(path).resize(size).save(path)
    done = check(washers, rules)
    assert (done.exit_code, "two resolutions" in done.output) == (is_refused, is_refused)


def test_a_model_carries_its_rules_and_reports_how_well_it_measures(compact_run, home, tmp_path):
    shutil.copytree(compact_run.home, home, symlinks=True)
    dataset = shutil.copytree(compact_run.dataset, tmp_path / "scratches")
    (home / "datasets/scratches").unlink()
    (home / "datasets/scratches").symlink_to(dataset)
    before = load_model(Home().registry("scratches").current)
    photo = next(p for p in sorted(dataset.glob("valid/*.jpg")) if before.inspect(p).label == "pit")
    Image.new("L", Image.open(photo).size, 255).save(dataset / "face.png")
    regions = {"face": {"mask": "face.png", "limits": {"default": {"area": "0.01 mm2"}}}}
    rules = {"mm_per_pixel": 0.1, "regions": regions}
    (dataset / "coach.yaml").write_text(json.dumps({"rules": rules}))
    assert answer("models", "promote", "scratches", "--force")["version"] == 2
    (dataset / "face.png").unlink()
    answer("models", "export", "scratches", "--out", tmp_path / "out")
    reason = load_model(tmp_path / "out").inspect(photo).reason
    assert reason.endswith(" mm2 in face, over the limit of 0.01.")
    current = Home().registry("scratches").current
    rows = read_json(current / "metrics.json")["measured_over_labelled_size"]
    assert {row["measure"] for row in rows} == {"area", "length", "width"}
    assert all(row["5th percentile"] <= row["median"] < 3 for row in rows)
    assert "How well it measures" in (current / "report.html").read_text()
