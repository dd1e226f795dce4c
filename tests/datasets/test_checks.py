"""Leaks, made splits, renamed classes and odd boxes."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from coach_pipeline import DatasetError, ImageDataset
from coach_pipeline.datasets.checks import duplicates
from coach_pipeline.datasets.index import image_facts
from coach_pipeline.tasks.labelled_dataset import check
from tests.support import layouts
from tests.support.helpers import SHARED_DATA, coach, edit_labels

TRAIN, VALID = "train/synthetic_train_001.jpg", "valid/synthetic_valid_001.jpg"


def problems(dataset, *options):
    found = json.loads(coach("check", dataset, "--json", *options).stdout)["problems"]
    return {p["code"]: p for p in found if p["code"] != "few-examples"}


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_the_same_picture_in_train_and_valid_is_an_error_unless_it_is_dropped(dataset, kind):
    shutil.copy(dataset / TRAIN, dataset / VALID)
    if kind == "PNG":
        Image.open(dataset / TRAIN).save(dataset / VALID, kind)
    with pytest.raises(DatasetError, match=f"{VALID}: .* as {TRAIN}.*drop_leaks"):
        ImageDataset.validate(dataset)
    assert "leaks-dropped" in problems(dataset, "--set=drop_leaks=true")
    kept = ImageDataset.validate(dataset, drop_leaks=True).files()
    assert {dataset / TRAIN, dataset / VALID} & set(kept) == {dataset / VALID}


def test_every_copy_of_a_leaked_picture_is_dropped(dataset):
    copies = [dataset / TRAIN, dataset / "train/synthetic_train_002.jpg"]
    for path, kind in zip(copies, ("PNG", "BMP"), strict=True):
        Image.open(dataset / VALID).save(path, kind)
    assert not set(copies) & set(ImageDataset.validate(dataset, drop_leaks=True).files())


def test_roboflows_twins_are_known_by_name(dataset):
    for split, file, digit in (("train", TRAIN, "a"), ("valid", VALID, "b")):
        (dataset / file).rename(dataset / split / (name := f"part_jpg.rf.{digit * 32}.jpg"))
        with edit_labels(dataset, split) as coco:
            coco["images"][0]["file_name"] = name
    assert problems(dataset)["near-duplicates"]["severity"] == "warning"


@pytest.mark.shared_data
@pytest.mark.parametrize("name", ["aliens", "elpv-cls", "ball-screw"])
def test_other_parts_under_a_fixed_camera_are_no_near_duplicates(name):
    assert "near-duplicates" not in problems(SHARED_DATA / name)


@pytest.mark.shared_data
def test_the_same_part_in_two_splits_is_found_among_its_look_alikes(tmp_path):
    folder = shutil.copytree(
        SHARED_DATA / "aliens", tmp_path / "aliens", copy_function=shutil.copyfile
    )
    original = max(folder.glob("train/good/*"))
    copy = ImageOps.mirror(Image.open(original).convert("RGB")).point(lambda value: value * 0.8)
    copy.save(folder / "test/good/again.jpg", quality=80)
    found = problems(folder)["near-duplicates"]
    assert (found["file"].endswith("again.jpg"), original.name in found["message"]) == (True, True)
    assert found["message"].startswith("1 image(s)")


@pytest.mark.shared_data
def test_altered_copies_are_found_and_other_pictures_are_not():
    sets = ("bccd", "car-damage", "crack-seg", "neu-det")  # These have no near-duplicates.
    paths = [path for name in sets for path in sorted(SHARED_DATA.glob(f"{name}/valid/*.jpg"))][::2]
    images = [ImageOps.contain(Image.open(path), (160, 160)) for path in paths]
    changes = [ImageOps.mirror, lambda i: i.rotate(90, expand=True), lambda i: i.reduce(2)]
    changes += [lambda i: i.point(lambda value: value * 0.7), ImageOps.flip]
    altered = [changes[n % len(changes)](image) for n, image in enumerate(images)]
    looks = (
        duplicates.stack(list(map(duplicates.perceptual_hash, group)))
        for group in (altered, images)
    )
    pairs = {(row, other) for row, other, _ in duplicates.find_near_duplicates(*looks)}
    assert pairs == {(row, row) for row in range(len(images))}


@pytest.mark.parametrize(
    ("rewrite", "code"),
    [
        (lambda x, y, w, h: [x / 480, y / 360, w / 480, h / 360], "boxes-look-normalised"),
        (lambda x, y, w, h: [x, y, x + w, y + h], "boxes-look-like-corners"),
        (lambda x, y, w, h: [x, y, 5, 5], "small-objects"),
    ],
)
def test_boxes_in_another_form_are_pointed_out(dataset, rewrite, code):
    assert code not in problems(dataset)
    with edit_labels(dataset) as coco:
        for annotation in coco["annotations"]:
            annotation["bbox"] = rewrite(*annotation["bbox"])
    severity = problems(dataset, "--model=owlvit")[code]["severity"]
    assert severity == ("warning" if "small" in code else "error")


def test_doubled_boxes_and_rare_classes_are_counted(dataset):
    with edit_labels(dataset) as coco:
        coco["annotations"] += coco["annotations"][:2]
    assert problems(dataset)["doubled-box"]["message"].startswith("2 object(s) of train")
    assert "few-examples" in coach("check", dataset).stdout


def test_classes_are_renamed_merged_and_ignored(dataset):
    before = check(dataset)["splits"]
    (dataset / "coach.yaml").write_text("rename: {scratch: pit}\nignore: [dnet]")
    merged = json.loads(coach("check", dataset, "--json").stdout)
    assert (merged["classes"], merged["splits"]) == (["pit"], before)
    assert "'dnet'" in problems(dataset)["unknown-class"]["message"]
    labels = ImageDataset.validate(dataset, rename={"scratch": "pit"}).labels
    assert labels.splits["valid"].category_ids == [2]
    labels = ImageDataset.validate(dataset, rename={"pit": "dent"}, ignore=["scratch"]).labels
    assert (labels.classes, labels.splits["valid"].category_ids) == (["dent"], [2])
    assert (
        0
        < sum(len(s.annotations) for s in labels.splits["train"].samples)
        < before["train"]["objects"]
    )


def write_unsplit(root, count):
    """One image in 25 has the rare class. Every tenth has a mirrored twin."""
    layouts.write(root / "classes.txt", "common\nrare\n")
    for number in range(count):
        noise = np.random.default_rng(number).integers(0, 255, (16, 16), np.uint8)
        image = Image.fromarray(noise).resize((64, 64))
        for name in [f"{number}", *([f"{number}-twin"] if number % 10 == 0 else [])]:
            (ImageOps.mirror(image) if "twin" in name else image).save(root / f"{name}.png")
            layouts.write(root / f"{name}.txt", f"{int(number % 25 == 1)} .5 .5 .4 .4")


def held_out(root, **options):
    return {s.id for s in ImageDataset.validate(root, **options).labels.splits["valid"].samples}


@pytest.mark.parametrize("seed", range(4))
def test_a_made_split_is_stratified_keeps_twins_together_and_lasts(tmp_path, seed):
    write_unsplit(root := tmp_path / "flat", 100)
    valid = held_out(root, split_seed=seed)
    assert 10 <= len(valid) <= 36
    assert len(valid & {"1", "26", "51", "76"}) == 1
    assert all((f"{n}" in valid) == (f"{n}-twin" in valid) for n in range(0, 100, 10))
    assert valid != held_out(root, split_seed=seed + 1)
    assert "images are held out" in problems(root)["split-made"]["message"]
    write_unsplit(root, 125)
    later = {id_ for id_ in held_out(root, split_seed=seed) if int(id_.split("-")[0]) < 100}
    assert later - valid <= {"1", "26", "51", "76"} >= valid - later  # Only the rare class moves.


def test_only_a_changed_image_is_decoded_again_and_the_dataset_is_left_as_it_was(
    dataset, monkeypatch
):
    decoded, glance = [], image_facts.glance
    monkeypatch.setattr(image_facts, "glance", lambda *a: decoded.append(a[1]) or glance(*a))
    monkeypatch.chdir(dataset)
    monkeypatch.delenv("COACH_HOME")
    files = set(dataset.rglob("*"))
    assert check(dataset) == check(dataset)
    assert len(decoded) == 5
    (dataset / TRAIN).write_bytes(
        (dataset / TRAIN).read_bytes()[:-500].ljust((dataset / TRAIN).stat().st_size // 2)
    )
    assert problems(dataset)["corrupt-image"]["file"] == decoded[-1] == str(dataset / TRAIN)
    assert (len(decoded), set(dataset.rglob("*"))) == (6, files)


def test_a_turned_photo_is_checked_upright(dataset):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(dataset / TRAIN).rotate(90, expand=True).save(dataset / TRAIN, exif=exif)
    assert check(dataset)["ok"]
    Image.new("RGB", (480, 360)).save(dataset / TRAIN, exif=exif)
    assert "Upright, it is 360 x 480" in problems(dataset)["size-mismatch"]["message"]


@pytest.mark.parametrize("look_alikes", [1, 30])
def test_a_copy_is_a_leak_however_many_look_alikes_lie_beside_it(dataset, look_alikes):
    original = Image.open(min(dataset.glob("valid/*.jpg")))
    pictures = {"copy.bmp": original, "z-mirror.png": ImageOps.mirror(original)}
    for number in range(look_alikes):
        (alike := original.copy()).putpixel((number, 0), (0, 0, 0))
        pictures[f"{'az'[number % 2]}{number}.png"] = alike
    with edit_labels(dataset) as coco:
        for id_, (name, picture) in enumerate(pictures.items(), start=100):
            picture.save(dataset / "train" / name)
            coco["images"].append({"id": id_, "file_name": name})
    with pytest.raises(DatasetError, match=r"in train as train/copy\.bmp"):
        ImageDataset.validate(dataset)
    kept = {path.name for path in ImageDataset.validate(dataset, drop_leaks=True).files()}
    assert pictures.keys() - kept == {"copy.bmp"}


def test_more_objects_than_the_model_can_find_at_once_are_warned_of(dataset):
    with edit_labels(dataset) as coco:
        boxes = [[20 * (n % 21), 30 * (n // 21), 18, 18] for n in range(189)]
        coco["annotations"] += [{"image_id": 1, "category_id": 2, "bbox": box} for box in boxes]
    command = ["check", dataset, "--model=owlvit"]
    assert "more objects than the 144" in coach(*command).stdout
    assert "more objects than" not in coach(*command, "--set=tile_size=256").stdout
