import json

import numpy as np
import pytest

from coach_pipeline import ImageDataset
from tests.support.checking import check, codes, messages, verdicts
from tests.support.helpers import ANNOTATIONS, coach, edit_labels
from tests.support.pictures import save_mask, save_noise, write_folders

BOX = "<annotation><object><name>dent</name><bndbox>{}</bndbox></object></annotation>".format(
    "<xmin>2</xmin><ymin>2</ymin><xmax>20</xmax><ymax>20</ymax>"
)
SHAPE = {"label": "dent", "shape_type": "rectangle", "points": [[2, 2], [20, 20]]}


@pytest.mark.parametrize("folder", ["", "good"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.xlsx", "PK"),
        ("inspection.csv", "serial;found\n17;yes"),
        ("{}/0.csv", "2,2,20,20"),
        ("checks.csv", "file,split,Merkmal\n{}/0.png,train,3\n{}/1.png,train,4"),
        ("boxes.csv", "filename,class,xmin,ymin,xmax,ymax\n0.png,dent,2,2,20,20"),
        ("export.json", '{{"0.png": 1}}'),
        ("metadata.jsonl", '{{"file_name": "3.png", "y": 1}}'),
        ("project-1.json", '[{{"image": "/upload/ab12-3.png", "choice": 1}}]'),
        ("defects.txt", "3\n7"),
        ("{}/0.txt", "NG"),
        ("{}/0.png.txt", "0 0.5 0.5 0.2 0.2"),
        ("{}/0.json", '{{"camera": "top", "result": 2}}'),
        ("Annotations/0.xml", BOX),
        ("masks/0.npy", "NUMPY"),
    ],
)
def test_labels_that_are_not_read_stop_a_run_of_good_parts(tmp_path, folder, name, content):
    root = write_folders(tmp_path / "d", {folder: 9})
    path = root / name.format(folder or ".")
    path.parent.mkdir(exist_ok=True)
    path.write_text(content.format(*[folder or "."] * 2))
    assert f"{path}: This may hold labels" in messages(check(root, "--model=anomaly"))
    assert "no labels here" not in messages(check(root))
    excluded = f"--set=exclude={path.name}"
    assert verdicts(root, "--model=anomaly", excluded) == ({"good": 9}, {})


def test_masks_that_fit_no_image_stop_it_too(tmp_path):
    root = write_folders(tmp_path / "d", {"good": 9})
    save_mask(root / "Masken/m7.png", np.eye(32, 48) * 255)
    assert "m7.png: This mask has no image" in messages(check(root))


def test_file_names_that_say_faulty_stop_a_plain_folder(tmp_path):
    root = write_folders(tmp_path / "d", {"": 9})
    save_noise(root / "no_defect_7.png")
    assert check(root, "--model=anomaly")["ok"]
    save_noise(root / "cam1_NG_0042.png")
    assert "cam1_NG_0042.png: 1 image(s)" in messages(check(root, "--model=anomaly"))


def test_every_other_file_is_clutter_or_named(tmp_path):
    root = write_folders(tmp_path / "d", {"good": 9})
    for name in ("Thumbs.db", "good/desktop.ini", "README.txt", "LICENSE", "~$a.xlsx", "a.pdf"):
        (root / name).write_text("labels of 0.png")
    assert codes(check(root)) == {"split-made"}
    (root / "good/0.json").write_text('{"exposure_us": 1200, "gain": 2}')
    (root / "line.mp4").write_text("")
    result = check(root)
    named = [p["file"] for p in result["problems"] if p["code"] == "unread-files"]
    assert (result["ok"], named) == (True, [str(root / "good/0.json"), str(root / "line.mp4")])


@pytest.mark.parametrize(
    ("files", "content"),
    [
        ("{split}/{image}.xml", BOX),
        ("{split}/{image}.json", json.dumps({"shapes": [SHAPE]})),
        ("{split}/{image}.txt", "0 0.5 0.5 0.4 0.4"),
        ("{split}/labels/{image}.txt", "0 0.5 0.5 0.4 0.4"),
    ],
)
def test_labels_may_keep_their_images_suffix(tmp_path, files, content):
    root = write_folders(tmp_path / "d", {"train": 3, "valid": 2})
    if files.endswith(".txt"):
        (root / "classes.txt").write_text("dent")
    for image in list(root.glob("*/*.png")):
        path = root / files.format(split=image.parent.name, image=image.name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(content)
    assert check(root)["counts"] == {"dent": {"train": 3, "valid": 2}}


@pytest.mark.parametrize(
    ("project", "content"),
    [("obj.data", "classes = 1\nnames = cfg/Fehler.txt"), ("data.yaml", "names: cfg/Fehler.txt")],
)
def test_a_project_file_may_point_to_a_list_of_any_name(tmp_path, project, content):
    root = write_folders(tmp_path / "d", {"train": 3, "valid": 2})
    for image in list(root.glob("*/*.png")):
        image.with_suffix(".txt").write_text("0 0.5 0.5 0.4 0.4")
    (root / project).write_text(content)
    (root / "train/Fehler.txt").write_text("dent\n")
    result = check(root)
    assert (result["ok"], result["classes"], codes(result)) == (True, ["dent"], {"few-examples"})


@pytest.mark.parametrize("name", ["coach.yml", "coach.yaml.txt", "Coach.YAML", "line/coach.yaml"])
def test_settings_under_another_name_stop_the_check(tmp_path, name):
    root = write_folders(tmp_path / "d", {"line/good": 9, "line/polished": 8})
    (root / name).write_text("good_classes: [polished]")
    done = coach("check", root)
    assert (done.exit_code, name in done.output, "Rename it coach.yaml" in done.output) == (1, 1, 1)


def test_the_check_refuses_the_rules_that_training_would(dataset, tmp_path):
    (dataset / "coach.yaml").write_text("rules: {ignore: [dnet]}")
    assert "coach.yaml: In `rules`: Unknown class 'dnet'" in messages(check(dataset))
    (dataset / "coach.yaml").write_text("goals: {dnet: recall >= 0.9}")
    assert "In `goals`: Unknown class 'dnet'" in messages(check(dataset), "warning")
    sorted_parts = write_folders(tmp_path / "d", {"ok": 8, "nok": 8})
    assert "takes no `rules`" in messages(check(sorted_parts, "--set=rules.min_size=4"))


@pytest.mark.parametrize(
    ("marked", "attributes", "crowds"),
    [(1, {"occluded": False}, 0), (99, None, 0), (1, None, 1)],
)
def test_only_true_crowds_stay_crowds(dataset, marked, attributes, crowds):
    for path in dataset.glob(f"*/{ANNOTATIONS}"):
        with edit_labels(dataset, path.parent.name) as coco:
            is_train = path.parent.name == "train"
            for one in coco["annotations"][: marked if is_train or marked > 1 else 0]:
                image = next(i for i in coco["images"] if i["id"] == one["image_id"])
                size = [image["height"], image["width"]]
                rle = {"size": size, "counts": [9, 9, size[0] * size[1] - 18]}
                one |= {"iscrowd": 1, "segmentation": rle, "attributes": attributes}
    read = ImageDataset.validate(dataset)
    samples = read.labels.splits["train"].samples
    assert sum(a.crowd for sample in samples for a in sample.annotations) == crowds
    (said,) = (problem.message for problem in read.problems if problem.code == "crowds")
    assert ("are crowds" if crowds else "are read as objects") in said
