"""Choosing the crop and the resolution of `anomaly` and `classifier`, on synthetic images."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from coach_pipeline import Anomaly, GoodParts, PatchParams, SettingsError
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.project import Project


def write(folder, draw, size_wh=(900, 600)):
    (folder / "good").mkdir(parents=True)
    for seed in range(10):
        rng = np.random.default_rng(seed)
        blotches = Image.fromarray(rng.integers(95, 105, (6, 9), np.uint8))
        image = blotches.resize(size_wh).convert("RGB")
        draw(ImageDraw.Draw(image), rng)
        image.save(folder / "good" / f"{seed}.png", compress_level=1)
    return folder


def choose(folder, **params):
    said = []
    train = GoodParts.validate(folder).labels.splits["train"]
    chosen = Anomaly.choose_params(train, PatchParams(**params).model_dump(), said.append)
    return chosen, " ".join(one.message for one in said)


def in_a_fixture(pen, rng):
    pen.ellipse((np.array([300, 150, 600, 450]) + rng.integers(-10, 10)).tolist(), "orange")


def anywhere(pen, rng):
    pen.circle(rng.uniform((60, 60), (840, 540)).tolist(), 50, "orange")


def woven(pen, rng):
    for column in range(rng.integers(3), 1800, 3):
        pen.line((column, 0, column, 600), (int(rng.integers(150, 170)),) * 3)


def test_parts_in_one_place_are_cropped_to_and_coach_says_so(tmp_path):
    chosen, said = choose(write(tmp_path / "parts", in_a_fixture))
    left, top, right, bottom = chosen["crop"]
    assert (240 < left < 290, 100 < top < 140, 610 < right < 660, 460 < bottom < 500) == (True,) * 4
    assert f"Chose crop: {chosen['crop']}" in said
    assert f"Chose image_size: {chosen['image_size']}, because the preset is balanced" in said


def test_a_crop_covers_the_places_that_parts_shift_to(tmp_path):
    left, _, right, _ = choose(write(tmp_path / "parts", anywhere))[0]["crop"] or (0, 0, 900, 0)
    assert right - left > 550


def test_a_plain_surface_is_seen_whole_and_a_fine_texture_at_a_higher_resolution(tmp_path):
    plain = write(tmp_path / "plain", lambda pen, rng: None)
    fabric = write(tmp_path / "fabric", woven, (1800, 600))
    assert choose(plain)[0] == {"crop": None, "image_size": 392}
    assert choose(fabric)[0] == {"crop": None, "image_size": 644}
    assert choose(fabric, preset="fast")[0]["image_size"] == 196


def test_small_images_are_enlarged_only_so_far(tmp_path):
    folder = write(tmp_path / "parts", lambda pen, rng: None, (84, 84))
    assert choose(folder, preset="best")[0]["image_size"] == 350


def test_what_the_user_gives_is_kept_and_a_region_is_the_crop(tmp_path):
    folder = write(tmp_path / "parts", in_a_fixture)
    assert choose(folder, crop=[0, 0, 450, 600], image_size=98) == ({"crop": [0, 0, 450, 600]}, "")
    with pytest.raises(SettingsError, match="lies outside the images, of 900 x 600"):
        choose(folder, crop=[900, 0, 950, 50])
    with pytest.raises(SettingsError, match="crop"):
        PatchParams(crop=[50, 0, 40, 10])
    project = Project(Home(), "parts", {"rules": {"region": [10, 20, 300, 400]}}, folder)
    assert project.params().crop == [10, 20, 300, 400]
