import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw, ImageFilter

from coach_pipeline import DatasetError, GoodParts, ImageDataset
from coach_runtime.images.masks import decode_mask
from tests.support.checking import check, codes, images_of, messages, verdicts
from tests.support.helpers import coach
from tests.support.pictures import save_mask, save_noise, write_folders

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
        ("{}_images/a.jpg", "{}_masks/a.png"),
        ("imgs_{}/a.jpg", "GT_{}/a.gif"),
        ("{}/Bilder/a.jpg", "{}/Masken/a.jpg.png"),
        ("{}/image_7.png", "{}/mask_7.png"),
        ("{}/a.png", "{}/a_fehler.png"),
        ("{}/a.png", "{}/a.bmp"),
        ("{}/input/a.png", "{}/target/a.png"),
        ("segmentation/{}/images/a.jpg", "segmentation/{}/masks/a.jpg"),
        ("{}/a/images/a.png", "{}/a/masks/f3c1.png"),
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


def drawn(first=255, second=255, background=0, mode="L", scale=1):
    """Two ellipses, in the boxes OVALS."""
    image = Image.new(mode, (128 * scale, 96 * scale), background)
    for (x, y, width, height), colour in zip(OVALS, (first, second), strict=True):
        corners = x * scale, y * scale, (x + width) * scale - 1, (y + height) * scale - 1
        ImageDraw.Draw(image).ellipse(corners, colour)
    return image


def with_rims(width, void=255, first=1, second=2, mode="L"):
    rim = drawn().filter(ImageFilter.MaxFilter(2 * width + 1))
    image = Image.composite(Image.new(mode, rim.size, void), Image.new(mode, rim.size), rim)
    return Image.composite(drawn(first, second, mode=mode), image, drawn())


def resized(image, resample):
    return image.resize((128, 96), resample)


OVALS = [(14, 20, 44, 16), (76, 48, 32, 26)]
PURPLE, YELLOW, RED = (68, 1, 84), (253, 231, 36), (255, 0, 0)
ONE, BY_LEVEL = ["defect", "defect"], ["class_128", "class_255"]


@pytest.mark.parametrize(
    ("mask", "suffix", "classes"),
    [
        (drawn(0, 0, 255), ".png", ONE),
        (drawn(0, 0, 255), ".jpg", ONE),
        (drawn(RED, RED, "white", "RGB"), ".png", ONE),
        (drawn(YELLOW, YELLOW, PURPLE, "RGB"), ".png", ONE),
        (drawn(YELLOW, YELLOW, PURPLE, "RGB"), ".jpg", ONE),
        (drawn(2, 3, 1), ".png", ["class_2", "class_3"]),
        (drawn(), ".jpg", ONE),
        (drawn(RED, RED, mode="RGB"), ".jpg", ONE),
        (drawn(scale=2).reduce(2), ".png", ONE),
        (drawn(0, 0, 255, scale=3).reduce(3), ".png", ONE),
        (resized(drawn(scale=3), Image.Resampling.LANCZOS), ".png", ONE),
        (drawn().filter(ImageFilter.GaussianBlur(1.5)), ".png", ONE),
        (drawn(RED, RED, mode="RGB", scale=4).reduce(4), ".png", ONE),
        (drawn(128, 255), ".png", BY_LEVEL),
        (drawn(128, 255, scale=2).reduce(2), ".png", BY_LEVEL),
        (resized(drawn(128, 255, scale=3), Image.Resampling.BICUBIC), ".png", BY_LEVEL),
        (drawn(1, 255), ".png", ["class_1", "class_255"]),
        (with_rims(1), ".png", ["class_1", "class_2"]),
        (with_rims(5), ".png", ["class_1", "class_2"]),
        (with_rims(3, (224, 224, 192), (128, 0, 0), (128, 0, 0), "RGB"), ".png", ONE),
    ],
)
def test_a_mask_gives_its_objects_however_it_was_saved(tmp_path, mask, suffix, classes):
    for split in ("train", "valid"):
        save_noise(tmp_path / f"d/{split}/images/a.jpg", mask.size)
        (tmp_path / f"d/{split}/masks").mkdir()
        mask.save(tmp_path / f"d/{split}/masks/a{suffix}")
    names, (sample,) = read(tmp_path / "d")
    found = sorted((a.box_xywh, names[a.label]) for a in sample.annotations)
    assert [name for _, name in found] == classes
    assert np.abs(np.subtract([box for box, _ in found], OVALS)).max() <= 2


def test_empty_and_inverted_masks_follow_the_others(tmp_path):
    root = write(tmp_path / "d", 255 - RING)
    write(root, np.full_like(RING, 255), "{}/b.jpg", "{}/b.png")
    assert [[a.box_xywh for a in s.annotations] for s in read(root)[1]] == [BOXES, []]
    for name, pixels in (("b", 0 * RING), ("c", RING)):
        write(root, pixels, f"{{}}/{name}.jpg", f"{{}}/{name}.png")
    assert [[a.box_xywh for a in s.annotations] for s in read(root)[1]] == [BOXES, [], BOXES]


def test_a_thin_class_is_no_soft_edge(tmp_path):
    pixels = RING.copy()
    pixels[28, 2:40] = 128
    assert read(write(tmp_path / "d", pixels))[0] == BY_LEVEL


@pytest.mark.parametrize("mask", [drawn(1, 2), drawn(110, 255)])
def test_a_jpeg_of_several_classes_is_refused(tmp_path, mask):
    save_noise(tmp_path / "d/images/a.png", mask.size)
    (tmp_path / "d/masks").mkdir()
    mask.save(tmp_path / "d/masks/a.jpg")
    assert "a.jpg: This mask is a JPEG" in messages(check(tmp_path / "d"))


@pytest.mark.parametrize(
    "mask", ["{}/masks/CLASS/a.png", "{}/CLASS_masks/a.png", "{}/masks/a_CLASS.png"]
)
def test_each_class_may_have_masks_of_its_own(tmp_path, mask):
    for name, half in (("dent", np.arange(48) < 25), ("pit", np.arange(48) >= 25)):
        write(tmp_path / "d", RING * half, "{}/images/a.jpg", mask.replace("CLASS", name))
    classes, (sample,) = read(tmp_path / "d")
    found = [(classes[a.label], a.box_xywh) for a in sample.annotations]
    assert found == list(zip(["dent", "pit"], BOXES, strict=True))


@pytest.mark.parametrize(
    ("name", "lines", "first", "second"),
    [
        (
            "labelmap.txt",
            "# label\nbackground:0,0,0::\npit:9,8,7::\ndent:255,0,0::",
            RED,
            (9, 8, 7),
        ),
        ("class_names.txt", "_background_\ndent\npit", (128, 0, 0), (0, 128, 0)),
        ("classes.txt", "dent\npit", (1, 1, 1), (2, 2, 2)),
    ],
)
def test_a_list_names_the_values_and_voc_lists_give_the_splits(
    tmp_path, name, lines, first, second
):
    root = tmp_path / "d"
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / name).write_text(lines)
    for stem, split in (("a", "train"), ("b", "val")):
        save_noise(root / f"JPEGImages/{stem}.jpg", (128, 96))
        save_mask(root / f"SegmentationClass/{stem}.png", drawn(first, second, mode="RGB"))
        save_mask(root / f"SegmentationObject/{stem}.png", drawn(7, 9))
        (root / f"ImageSets/Segmentation/{split}.txt").write_text(stem)
    classes, (sample,) = read(root)
    found = {classes[a.label]: a.box_xywh for a in sample.annotations}
    assert (found, codes(check(root))) == ({"dent": OVALS[0], "pit": OVALS[1]}, {"few-examples"})


@pytest.mark.parametrize(
    ("good", "faulty", "mask"),
    [
        ("OK", "NG", "MASK/{}.png"),
        ("good", "defect", "ground_truth/{}_mask.png"),
        ("good", "crack", "mask/crack/{}.jpg"),
        ("normal_dir", "abnormal_dir", "mask_dir/{}.png"),
        ("ok", "ng", "ng_masks/{}.bmp"),
        ("良品", "不良品", "マスク/{}.png"),
        ("gut", "schlecht", "Fehlstellen/{}.png"),
        ("good", "crack", "ground_truth/crack/{}/000.png"),
    ],
)
def test_masks_beside_class_folders_are_never_a_class(tmp_path, good, faulty, mask):
    root = write_folders(tmp_path / "d", {good: 9, faulty: 6})
    for number in range(6):
        save_mask(root / mask.format(number), RING)
    assert verdicts(root) == ({good: 9}, {faulty: 6})
    assert (check(root)["task"], check(root)["masks"]) == ("anomaly", 6)
    assert check(root, "--model=compact")["good_parts"] == 9


def test_mvtec_loco_joins_each_images_masks(tmp_path):
    folders = {"train/good": 9, "validation/good": 3, "test/good": 2, "test/logical": 2}
    root = write_folders(tmp_path / "d", folders)
    for image in (0, 1):
        save_mask(root / f"ground_truth/logical/{image}/0.png", RING * (np.arange(48) < 25))
        save_mask(root / f"ground_truth/logical/{image}/1.png", RING * (np.arange(48) >= 25) // 2)
    test = GoodParts.validate(root).labels.splits["test"]
    masks = [decode_mask(s.annotations[0].mask) for s in test.samples if test.is_faulty(s)]
    assert (check(root)["task"], np.array_equal(masks, [RING > 0] * 2)) == ("anomaly", True)


def test_mvtec_ad_2_leaves_its_private_folders_out(tmp_path):
    folders = {"train/good": 9, "validation/good": 3, "test_public/good": 2, "test_public/bad": 1}
    root = write_folders(tmp_path / "d", folders | {"test_private": 3, "test_private_mixed": 3})
    save_mask(root / "test_public/ground_truth/bad/0_mask.png", RING)
    result = check(root)
    assert (result["task"], result["masks"]) == ("anomaly", 1)
    assert images_of(result) == {"train": 9, "valid": 3, "test": 3}
    assert "test_private_mixed: 3 image(s)" in messages(result, "warning")


def test_kolektor_has_one_class_and_its_masks_tell_the_good_parts(tmp_path):
    root = tmp_path / "d"
    for item in range(8):
        for part in range(2):
            save_noise(root / f"kos{item:02}/Part{part}.jpg")
            save_mask(root / f"kos{item:02}/Part{part}_label.bmp", RING * part)
    result = check(root)
    assert (result["ok"], result["classes"], result["good_parts"]) == (True, ["defect"], 8)
    assert verdicts(root, "--model=anomaly") == ({"good": 8}, {"defect": 8})


def test_a_faulty_part_is_never_good_for_want_of_a_mask(tmp_path):
    root = write_folders(tmp_path / "d", {"good": 9, "crack": 8, "test_images": 2})
    for number in range(7):
        save_mask(root / f"masks/{number}.png", RING)
    result = check(root, "--model=compact")
    assert (result["good_parts"], sum(images_of(result).values())) == (9, 16)
    save_mask(root / "masks/8.png", RING)
    assert "8.png: It marks a defect in good/8.png" in messages(check(root))


def test_a_photo_in_two_formats_is_no_mask(tmp_path):
    root = write_folders(tmp_path / "d", {"good": 8, "dent": 8})
    for path in list(root.glob("*/*.png")):
        grey = Image.open(path).convert("L")
        grey.save(path)
        grey.save(path.with_suffix(".jpg"))
    assert verdicts(root) == ({"good": 8}, {"dent": 8})


def test_backlit_parts_are_no_masks(tmp_path):
    for name in ("good", "burr", "chip"):
        for number in range(8):
            save_mask(tmp_path / f"d/{name}/{number}.png", np.roll(RING, number + ord(name[0]) * 9))
    assert verdicts(tmp_path / "d") == ({"good": 8}, {"burr": 8, "chip": 8})
