"""The inputs of `anomaly` and `classifier`: the crop, the tiles and the local contrast."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from coach_runtime.images.contrast import CHANNELS
from coach_runtime.models.patch_graph import WHOLE, CroppedGrid

SPANS = st.tuples(st.floats(0, 0.9), st.floats(0.02, 1)).map(lambda s: (s[0], min(sum(s), 1)))


def joined(tiles):
    return np.vstack([np.hstack(row) for row in tiles])


@settings(max_examples=60)
@given(st.integers(56, 800), st.integers(1, 900), st.integers(1, 300), SPANS, SPANS)
def test_any_image_fills_whole_patches_within_the_budget(size, width, height, across, down):
    grid = CroppedGrid(size, 14, (across[0], down[0], across[1], down[1]))
    inputs = grid.inputs(Image.new("RGB", (width, height), (9, 99, 199)))
    pixels = joined(inputs["tiles"])
    rows, columns = np.divide(pixels.shape[:2], 14).astype(int)
    assert (pixels == (9, 99, 199)).all()
    assert all(side % 14 == 0 and side <= 48 * 14 for side in inputs["tiles"].shape[2:4])
    assert 4 <= rows * columns <= 1.4 * (size / 14) ** 2
    assert (inputs["contrast"].shape, inputs["contrast"].max()) == ((rows * columns, CHANNELS), 0)
    numbers = np.arange(rows * columns).reshape(rows, columns)
    even = grid.as_image_map(numbers, (width, height))
    assert set(even.flat) == set(numbers.flat)


@pytest.mark.parametrize("crop", [WHOLE, (0.3, 0.2, 0.6, 0.7)])
@pytest.mark.parametrize("size_wh", [(1500, 1000), (4096, 256)])
@pytest.mark.parametrize("place", [(0.45, 0.5), (0.9, 0.1)], ids=["middle", "corner"])
def test_a_spot_shows_in_the_same_place_in_the_pixels_and_in_the_contrast(crop, size_wh, place):
    image = Image.new("RGB", size_wh, "grey")
    centre = np.multiply(place, size_wh)
    ImageDraw.Draw(image).ellipse((*(centre - 6), *(centre + 6)), "white")
    grid = CroppedGrid(420, 14, crop)
    inputs = grid.inputs(image)
    pixels = joined(inputs["tiles"])[..., 0]
    by_patch = pixels.reshape(len(pixels) // 14, 14, -1, 14).max(axis=(1, 3))
    for patch_map in (by_patch, inputs["contrast"].max(axis=1).reshape(by_patch.shape)):
        even = grid.as_image_map(patch_map, size_wh)
        middles = (np.argwhere(even == even.max()) + 0.5) / even.shape
        assert abs(middles[:, ::-1] - place).max(axis=1).min() < 0.07


def test_a_crop_gets_smaller_patches_and_a_strip_gets_tiles():
    def patch_width(crop):
        columns, _ = CroppedGrid(420, 14, crop).sides((1500, 1000))
        return 1500 * np.diff(columns.edges()).min()

    assert patch_width((0.3, 0.2, 0.6, 0.7)) < 0.6 * patch_width(WHOLE)
    assert [side.tiles for side in CroppedGrid(420, 14, WHOLE).sides((4096, 256))] == [3, 1]


def test_a_speck_that_shrinking_loses_keeps_its_contrast():
    image = Image.new("RGB", (6000, 4000), (140,) * 3)
    ImageDraw.Draw(image).ellipse((3001, 1203, 3012, 1214), (60,) * 3)
    inputs = CroppedGrid(210, 14, WHOLE).inputs(image)
    assert 140 - inputs["tiles"].min() < 20 < 50 < inputs["contrast"].max()


def test_an_edge_has_no_contrast_and_hides_no_speck_in_its_patch():
    image = Image.new("RGB", (6000, 4000), (140,) * 3)
    draw = ImageDraw.Draw(image)
    draw.polygon([(0, 0), (3100, 0), (2700, 4000), (0, 4000)], (20,) * 3)
    grid = CroppedGrid(210, 14, WHOLE)
    assert grid.inputs(image)["contrast"].max() < 10
    draw.ellipse((3011, 1203, 3022, 1214), (60,) * 3)
    assert grid.inputs(image)["contrast"].max() > 50


def test_a_speck_of_another_colour_has_contrast_though_it_is_as_bright():
    image = Image.new("RGB", (1500, 1000), (128,) * 3)
    ImageDraw.Draw(image).rectangle((700, 400, 707, 407), (180, 106, 106))
    assert image.convert("L").getextrema() == (128, 128)
    assert CroppedGrid(210, 14, WHOLE).inputs(image)["contrast"].max() > 40
