import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

from coach_pipeline import CocoRoboflow, DatasetError
from coach_pipeline.contract.labels import LabelledImages
from coach_pipeline.datasets.formats.shapes import read_mask
from coach_pipeline.tasks.labelled_dataset import check
from coach_runtime.images.masks import decode_mask, encode_mask
from tests.support.helpers import ANNOTATIONS, SHARED_DATA, coach, edit_labels, read_json

FIRST = "train/synthetic_train_001.jpg"
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8),
    lambda inner: (
        st.lists(inner, max_size=7) | st.dictionaries(st.sampled_from(["size", "counts"]), inner)
    ),
    max_leaves=10,
)


def codes(dataset):
    return [
        problem["code"]
        for problem in check(dataset)["problems"]
        if problem["code"] != "few-examples"
    ]


def normalised(dataset):
    path = dataset.parent / "dataset.json"
    CocoRoboflow.validate(dataset).write(path)
    return LabelledImages.read(path)


@pytest.mark.shared_data
def test_bccd_reads_as_its_readme_describes_it():
    result = json.loads(coach("check", SHARED_DATA / "bccd", "--json").stdout)
    assert result["ok"]
    assert result["classes"] == ["Platelets", "RBC", "WBC"]
    assert result["splits"] == {
        "train": {"images": 255, "objects": 3450},
        "valid": {"images": 73, "objects": 967},
        "test": {"images": 36, "objects": 471},
    }
    counts = [(p["severity"], p["code"], p["message"][:2]) for p in result["problems"]]
    assert counts == [("warning", "empty-box", "2 "), ("warning", "near-duplicates", "1 ")]


@pytest.mark.parametrize(
    ("corrupt", "code", "file"),
    [
        (lambda d: shutil.rmtree(d / "train"), "missing-split", "train"),
        (lambda d: (d / "valid" / ANNOTATIONS).unlink(), "missing-split", "valid"),
        (
            lambda d: (d / "train" / ANNOTATIONS).write_text('{"images": ['),
            "broken-json",
            ANNOTATIONS,
        ),
        (lambda d: (d / "train" / ANNOTATIONS).write_text("[" * 10**5), "broken-json", ANNOTATIONS),
        (lambda d: (d / "train" / ANNOTATIONS).write_text("[]"), "not-coco", ANNOTATIONS),
        (lambda d: (d / FIRST).unlink(), "missing-image", FIRST),
        (lambda d: (d / FIRST).write_text("<html>"), "corrupt-image", FIRST),
        (
            lambda d: (d / FIRST).write_bytes((d / FIRST).read_bytes()[:3000]),
            "corrupt-image",
            FIRST,
        ),
        (lambda d: Image.new("RGB", (360, 480)).save(d / FIRST), "size-mismatch", FIRST),
        (shutil.rmtree, "missing-dataset", "parts"),
    ],
)
def test_a_broken_file_is_named(dataset, corrupt, code, file):
    corrupt(dataset)
    result = coach("check", dataset, "--json")
    (problem,) = json.loads(result.stdout)["problems"]
    assert (result.exit_code, problem["severity"], problem["code"]) == (1, "error", code)
    assert problem["file"].endswith(file)
    with pytest.raises(DatasetError, match=file):
        CocoRoboflow.validate(dataset)


@pytest.mark.parametrize(
    ("section", "change", "code"),
    [
        ("annotations", {"image_id": 99}, "unknown-image"),
        ("annotations", {"category_id": 99}, "unknown-category"),
        ("annotations", {"bbox": [1, 2, 3]}, "not-coco"),
        ("annotations", {"bbox": [1, 2, float("nan"), 4]}, "not-coco"),
        ("annotations", {"bbox": [5, 5, 0, 9]}, "empty-box"),
        ("annotations", {"bbox": [400, 5, 200, 9]}, "box-outside-image"),
        ("annotations", {"segmentation": [[1, 1, 5, 5]]}, "bad-mask"),
        ("images", {"id": 2}, "duplicate-id"),
        ("images", {"file_name": "../valid/synthetic_valid_001.jpg"}, "image-in-two-splits"),
        ("categories", {"name": "pit"}, "duplicate-class"),
    ],
)
def test_a_bad_label_is_reported(dataset, section, change, code):
    with edit_labels(dataset) as coco:
        coco[section][0] |= change
    assert code in codes(dataset)


def test_all_errors_come_at_once(dataset):
    (dataset / FIRST).unlink()
    (dataset / "valid" / ANNOTATIONS).write_text("{")
    assert sorted(codes(dataset)) == ["broken-json", "missing-image"]


def test_unlisted_images_warn(dataset):
    shutil.copy(dataset / FIRST, dataset / "train" / "extra.JPG")
    assert check(dataset)["ok"]
    assert codes(dataset) == ["unlisted-images"]


@pytest.mark.parametrize("parent", ["defects", "scratch"])
def test_the_dummy_parent_is_no_class_even_with_a_childs_name(dataset, parent):
    for split in ("train", "valid"):
        with edit_labels(dataset, split) as coco:
            children = [{**c, "supercategory": parent} for c in coco["categories"]]
            coco["categories"] = [{"id": 0, "name": parent, "supercategory": "none"}, *children]
    labels = normalised(dataset)
    assert labels.classes == ["scratch", "pit"]
    assert labels.splits["valid"].category_ids == [1, 2]


def test_classes_match_by_name_and_keep_each_splits_ids(dataset):
    before = normalised(dataset).splits["valid"].samples
    with edit_labels(dataset, "valid") as coco:
        coco["categories"] = [{"id": "p", "name": "pit"}, {"id": 7, "name": "scratch"}]
        for annotation in coco["annotations"]:
            annotation["category_id"] = {1: "7", 2: "p"}[annotation["category_id"]]
    valid = normalised(dataset).splits["valid"]
    assert (valid.category_ids, valid.samples) == ([7, "p"], before)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_fingerprint_follows_content_alone(dataset, encoding):
    before = CocoRoboflow.validate(dataset).fingerprint
    moved = dataset.rename(dataset.with_name("moved"))
    path = moved / "train" / ANNOTATIONS
    path.write_text(json.dumps(read_json(path), indent=2), encoding, newline="\r\n")
    (moved / "valid").rename(moved / "Val")
    assert CocoRoboflow.validate(moved).fingerprint == before
    Image.new("RGB", (480, 360)).save(moved / FIRST)
    repainted = CocoRoboflow.validate(moved).fingerprint
    with edit_labels(moved) as coco:
        coco["annotations"][0]["bbox"][0] += 1
    assert len({before, repainted, CocoRoboflow.validate(moved).fingerprint}) == 3


def test_an_image_that_changes_after_the_check_is_refused(dataset):
    sample = normalised(dataset).splits["train"].samples[0]
    Image.new("RGB", (480, 360)).save(dataset / FIRST)
    with pytest.raises(DatasetError, match="changed after"):
        sample.open()


@given(st.data())
def test_any_annotation_file_gives_a_dataset_or_a_named_problem(dataset, data):
    path = dataset / "train" / ANNOTATIONS
    original = path.read_bytes()
    with edit_labels(dataset) as coco:
        entry = coco[data.draw(st.sampled_from(["images", "annotations", "categories"]))][0]
        entry[data.draw(st.sampled_from(sorted(entry)))] = data.draw(JSON_VALUES)
    try:
        result = check(dataset)
        assert normalised(dataset).classes if result["ok"] else result["problems"][0]["file"]
    finally:
        path.write_bytes(original)


@given(st.integers(1, 60), st.integers(1, 60), st.integers(0, 2**32), st.floats(0.001, 1))
def test_both_kinds_of_rle_give_their_mask_back(width, height, seed, density):
    mask = np.random.default_rng(seed).random((height, width)) < density
    mask[-1, -1] = True
    flat = np.concatenate([[False], mask.T.ravel(), [False]])
    counts = np.diff(np.flatnonzero(np.diff(flat)), prepend=0).tolist()
    for rle in (encode_mask(mask), {"size": [height, width], "counts": counts}):
        assert (decode_mask(read_mask(rle, width, height)) == mask).all()


@given(
    JSON_VALUES | st.builds(dict, size=st.just([6, 8]), counts=st.text("0123PQRo\\`", max_size=9))
)
def test_any_segmentation_is_a_mask_or_refused(segmentation):
    try:
        rle = read_mask(segmentation or [[]], 8, 6)
    except ValueError:
        return
    assert coco_mask.area(rle) == decode_mask(rle).sum() > 0
