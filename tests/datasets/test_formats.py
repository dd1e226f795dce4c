"""Every layout gives the same dataset, and any file gives a dataset or a named problem."""

import json
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from coach_pipeline import ImageDataset
from coach_pipeline.datasets.formats import parts
from coach_pipeline.tasks.labelled_dataset import check
from coach_runtime.images.masks import decode_mask
from tests.support import layouts
from tests.support.helpers import ANNOTATIONS, SHARED_DATA, edit_labels

FIRST = "synthetic_train_001"


def written(layout, dataset):
    layout(layouts.Source(dataset), root := dataset.with_name(layout.__name__))
    return root


def errors(root):
    return [p for p in check(root)["problems"] if p["severity"] == "error"]


def objects_by_image(root):
    labels = ImageDataset.validate(root).labels
    return {
        Path(sample.path).name: (
            split,
            [(labels.classes[a.label], a.box_xywh) for a in sample.annotations],
        )
        for split, content in labels.splits.items()
        for sample in content.samples
    }


@pytest.mark.shared_data
@pytest.mark.parametrize("layout", layouts.LAYOUTS, ids=lambda layout: layout.__name__)
def test_bccd_is_the_same_in_every_layout(tmp_path, layout):
    layout(source := layouts.Source(SHARED_DATA / "bccd"), root := tmp_path / "bccd")
    result, found = check(root), objects_by_image(root)
    assert (result["format"], result["classes"]) == (layouts.LAYOUTS[layout], source.classes)
    expected_codes = {"empty-box", "near-duplicates", "bad-mask", "split-made", "unread-files"}
    assert {problem["code"] for problem in result["problems"]} <= expected_codes
    assert len(found) == 364
    for split, images in source.splits.items():
        for image in images:
            its_split, objects = found[image["file_name"]]
            assert its_split == split or layout is layouts.label_studio
            assert [name for name, _ in objects] == [name for name, _ in image["objects"]]
            np.testing.assert_allclose(
                [b for _, b in objects], [b for _, b in image["objects"]], atol=0.01
            )


def test_yolo_takes_an_empty_or_missing_file_as_background(dataset):
    root = written(layouts.roboflow_yolo, dataset)
    (root / f"train/labels/{FIRST}.txt").unlink()
    (root / "train/labels/synthetic_train_002.txt").write_text("\n")
    found = objects_by_image(root)
    assert found[f"{FIRST}.jpg"] == found["synthetic_train_002.jpg"] == ("train", [])


def test_yolo_keeps_names_as_text_and_fills_its_polygons(dataset):
    root = written(layouts.roboflow_yolo, dataset)
    (root / "data.yaml").write_text("train: train\nnames: {1: 010, 0: no}\n")
    (root / f"train/labels/{FIRST}.txt").write_text("1.0 0 0 0,5 0 0,5 0,5 0 0,5 # half\n")
    labels = ImageDataset.validate(root).labels
    assert (labels.classes, labels.splits["valid"].category_ids) == (["no", "010"], [0, 1])
    assert all("valid" in sample.path for sample in labels.splits["valid"].samples)
    (only,) = labels.splits["train"].samples[0].annotations
    assert (only.label, only.box_xywh) == (1, (0, 0, 240, 180))
    assert decode_mask(only.mask).sum() == 240 * 180


BOMB = '<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>'


@pytest.mark.parametrize(
    ("layout", "file", "text", "code", "cause"),
    [
        (
            layouts.roboflow_yolo,
            f"train/labels/{FIRST}.txt",
            "\n2 .5 .5 .1 .1",
            "bad-line",
            "Line 2",
        ),
        (layouts.roboflow_yolo, f"train/labels/{FIRST}.txt", "0 .5 .5 nan .1", "bad-line", "nan"),
        (layouts.roboflow_yolo, f"train/labels/{FIRST}.txt", "0 .5 .5 .1", "bad-line", "neither"),
        (
            layouts.roboflow_yolo,
            "train/labels/gone.txt",
            "0 .5 .5 .1 .1",
            "missing-image",
            "no image",
        ),
        (layouts.roboflow_yolo, "data.yaml", "nc: 2", "not-yolo", "does not name"),
        (layouts.roboflow_yolo, "data.yaml", "a: &a [1]\nnames: *a", "not-yolo", "aliases"),
        (
            layouts.roboflow_yolo,
            "data.yaml",
            "names: !!python/object/apply:print [a]",
            "not-yolo",
            "tag",
        ),
        (
            layouts.roboflow_yolo,
            "data.yaml",
            "names: [a, b]\ntrain: ../parts/x",
            "missing-split",
            "no images",
        ),
        (layouts.roboflow_voc, f"train/{FIRST}.xml", BOMB, "not-voc", "entities"),
        (layouts.roboflow_voc, f"train/{FIRST}.xml", "<annotation>", "not-voc", "line 1"),
        (layouts.roboflow_voc, "train/gone.xml", "<annotation/>", "missing-image", "is missing"),
        (layouts.label_studio, "result.json", '{"images": [{', "broken-json", "line 1"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(dataset, layout, file, text, code, cause):
    (root := written(layout, dataset)).joinpath(file).write_text(text)
    (error,) = errors(root)
    assert (error["code"], error["file"]) == (code, str(root / file))
    assert cause in error["message"]


def test_names_match_in_either_normal_form(dataset):
    (dataset / f"train/{FIRST}.jpg").rename(dataset / unicodedata.normalize("NFD", "train/é.jpg"))
    with edit_labels(dataset) as coco:
        coco["images"][0]["file_name"] = unicodedata.normalize("NFC", "é.jpg")
    assert check(dataset)["splits"]["train"]["images"] == 3
    assert not errors(dataset)


def test_a_missing_image_is_not_taken_from_another_split_or_entry(dataset):
    (dataset / f"train/{FIRST}.jpg").rename(dataset / f"valid/{FIRST}.jpg")
    assert [error["code"] for error in errors(dataset)] == ["missing-image"]
    with edit_labels(dataset) as coco:
        coco["images"][0]["file_name"] = "gone/synthetic_train_002.jpg"
    assert [error["code"] for error in errors(dataset)] == ["ambiguous-image"]


@pytest.mark.parametrize("name", ["../../{}.jpg", "..\\..\\{}.jpg", "../../none.jpg", "/none.jpg"])
def test_a_name_that_climbs_out_is_refused(dataset, name):
    shutil.copy(dataset / f"train/{FIRST}.jpg", dataset.parent)
    with edit_labels(dataset) as coco:
        coco["images"][0]["file_name"] = name.format(FIRST)
    assert [error["code"] for error in errors(dataset)] == ["image-outside-dataset"]


def test_an_object_with_only_a_mask_gets_its_box(dataset):
    with edit_labels(dataset) as coco:
        first, second = coco["annotations"][:2]
        first |= {"bbox": [], "segmentation": [[[1, 2], [11, 2], [11, 22]]]}
        second |= {"segmentation": {"size": [360, 480], "counts": [365, 3, 480 * 360 - 368]}}
        del second["bbox"]
    boxes = [box for _, objects in objects_by_image(dataset).values() for _, box in objects]
    assert boxes[:2] == [(1, 2, 10, 20), (1, 5, 1, 3)]


def test_what_is_past_a_limit_is_refused_and_a_line_scan_is_not(dataset):
    Image.new("L", (2000, 50_000)).save(dataset / f"train/{FIRST}.jpg")
    with edit_labels(dataset) as coco:
        coco["images"][0] |= {"width": 2000, "height": 50_000}
    assert not errors(dataset)
    Image.new("1", (20_000, 20_000)).save(dataset / f"train/{FIRST}.jpg", "PNG")
    with edit_labels(dataset) as coco:
        coco["annotations"] += coco["annotations"][-1:] * parts.MAX_OBJECTS
    os.truncate(dataset / "valid" / ANNOTATIONS, 2 * 10**9)
    messages = " ".join(error["message"] for error in errors(dataset))
    assert all(limit in messages for limit in ("1000 MB", "20,000 objects", "178 megapixels"))


def test_a_pipe_is_refused_rather_than_waited_for(dataset):
    for file in (f"train/{FIRST}.jpg", f"valid/{ANNOTATIONS}"):
        (dataset / file).unlink()
        os.mkfifo(dataset / file)
    assert ["not a plain file" in error["message"] for error in errors(dataset)] == [True, True]


WORDS = ["0", "1", "-1", "0.5", "1e400", "nan", "", " ", "\n", "\0", "é", "\ud800", "..", "/"]
WORDS += [*"[]{}:,'\"<>&#*!-?", "null", "names", "train", "val", "<object>", "<polygon><x1>"]


@pytest.mark.parametrize(
    ("layout", "file"),
    [
        (layouts.cvat, "annotations/instances_Train.json"),
        (layouts.roboflow_yolo, "data.yaml"),
        (layouts.roboflow_yolo, f"train/labels/{FIRST}.txt"),
        (layouts.darknet, "train.txt"),
        (layouts.roboflow_voc, f"train/{FIRST}.xml"),
        (layouts.voc, "VOCdevkit/VOC2012/ImageSets/Main/val.txt"),
    ],
)
def test_any_edit_gives_a_dataset_or_a_named_problem(dataset, layout, file):
    path = (root := written(layout, dataset)) / file
    original = path.read_bytes().decode(json.detect_encoding(path.read_bytes()))

    @given(
        st.lists(
            st.tuples(st.integers(0, len(original)), st.integers(0, 9), st.sampled_from(WORDS)),
            max_size=3,
        )
    )
    def edited(edits):
        text = original
        for start, length, word in edits:
            text = text[:start] + word + text[start + length :]
        path.write_text(text, errors="surrogatepass")
        if faults := errors(root):
            assert all(fault["file"].startswith(str(root.parent)) for fault in faults)
        else:
            ImageDataset.validate(root).write(root.with_name("dataset.json"))

    edited()
