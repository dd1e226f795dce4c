import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from coach_pipeline import DatasetError, ImageDataset
from coach_runtime.images.masks import decode_mask
from tests.support.helpers import coach
from tests.support.pictures import save_mask, save_noise

RING = np.zeros((32, 48), np.uint8)
RING[4:14, 6:20], RING[7:10, 9:15], RING[20:23, 30:40] = 255, 0, 255
BOXES = [(6, 4, 14, 10), (30, 20, 10, 3)]


def write(root, pixels=RING, image="{}/a.jpg", mask="{}/a.png"):
    for split in ("train", "valid"):
        save_noise(root / image.format(split))
        save_mask(root / mask.format(split), pixels)
    return root


def read(root):
    labels = ImageDataset.validate(root).labels
    return labels.classes, labels.splits["train"].samples


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/a.jpg", "{}/a.png"),
        ("{}/a.png", "{}/a_mask.png"),
        ("{}/a.jpg", "{}/a_label.bmp"),
        ("{}/A.PNG", "{}/a_GT.png"),
        ("{}/images/a.png", "{}/masks/a.png"),
        ("images/{}/a.jpg", "annotations/{}/a.png"),
    ],
)
def test_each_region_of_a_mask_is_an_object_and_keeps_its_holes(tmp_path, image, mask):
    classes, (sample,) = read(write(tmp_path / "d", RING, image, mask))
    assert (classes, [a.box_xywh for a in sample.annotations]) == (["defect"], BOXES)
    assert np.array_equal(sum(decode_mask(a.mask) for a in sample.annotations), RING > 0)


@pytest.mark.parametrize("mode", ["1", "P", "RGB", "RGBA", "LA", "I;16"])
def test_a_mask_reads_the_same_in_any_mode(tmp_path, mode):
    root = write(tmp_path / "d")
    for path in root.glob("*/a.png"):
        Image.fromarray(RING).convert(mode).save(path)
    assert [a.box_xywh for a in read(root)[1][0].annotations] == BOXES


@settings(max_examples=15)
@given(arrays(np.uint8, (32, 48), elements=st.integers(0, 3), fill=st.just(0)))
def test_every_pixel_keeps_its_class(tmp_path_factory, pixels):
    pixels[0, :2] = 1, 2
    classes, (sample,) = read(write(tmp_path_factory.mktemp("d"), pixels))
    painted = sum(decode_mask(a.mask) * int(classes[a.label][-1]) for a in sample.annotations)
    assert np.array_equal(painted, pixels)


def test_colours_and_folders_name_classes(tmp_path):
    colours = np.stack([RING * (np.arange(48) < 25), RING * (np.arange(48) >= 25), 0 * RING], -1)
    assert read(write(tmp_path / "a", colours))[0] == ["colour_00ff00", "colour_ff0000"]
    for kind in ("crack", "pit"):
        write(tmp_path / "b", RING, f"{{}}/{kind}/a.jpg", f"{{}}/{kind}/a.png")
    assert read(tmp_path / "b")[0] == ["crack", "pit"]


def test_soft_edges_are_cut_at_half_and_bare_images_are_named(tmp_path):
    root = write(tmp_path / "d", np.maximum(RING, np.arange(48) * 2))
    save_noise(root / "train/bare.jpg")
    result = json.loads(coach("check", root, "--json").stdout)
    assert {"soft-masks", "images-without-masks"} <= {p["code"] for p in result["problems"]}
    assert (result["format"], result["recommended_model"]) == ("masks", "compact")
    assert [[a.box_xywh for a in s.annotations] for s in read(root)[1]] == [BOXES, []]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: save_mask(path, RING[:20]), "a.png: This mask is 48 x 20, but its image is"),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "a.png: This mask cannot be read"),
        (save_noise, "colours, so it is no mask"),
        (lambda path: save_mask(path.with_name("b_mask.png"), RING), "This mask has no image"),
    ],
)
def test_a_bad_mask_is_named(tmp_path, spoil, message):
    spoil(write(tmp_path / "d") / "train/a.png")
    with pytest.raises(DatasetError, match=message):
        read(tmp_path / "d")


def test_a_folder_of_good_parts_gives_negatives_in_any_format(dataset):
    save_noise(dataset / "good/part.jpg")
    assert [len(s.annotations) > 0 for s in read(dataset)[1]] == [True] * 3 + [False]
