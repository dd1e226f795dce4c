import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coach_pipeline.datasets.formats.class_folders import find_class_folders
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.project import Project
from tests.support.checking import check, images_of, messages, verdicts
from tests.support.helpers import ANNOTATIONS, SHARED_DATA, coach, edit_labels
from tests.support.pictures import save_mask, write_folders


@pytest.mark.parametrize(
    ("folders", "model", "classes"),
    [
        ({"good": 9}, "anomaly", ["good"]),
        ({"line 1/OK": 9, "line 1/NG": 2}, "anomaly", ["NG", "OK"]),
        ({"train/good": 9, "test/good": 2, "test/crack": 2}, "anomaly", ["crack", "good"]),
        ({"ok": 8, "nok": 8}, "classifier", ["nok", "ok"]),
        (
            {"day1/ok": 4, "day1/nok": 4, "day2/ok": 4, "day2/nok/dent": 4},
            "classifier",
            ["nok", "ok"],
        ),
        (
            {f"{s}/{c}": 3 for s in ("train", "val") for c in ("dent", "pit")},
            "classifier",
            ["dent", "pit"],
        ),
    ],
)
def test_the_layout_gives_the_model(tmp_path, folders, model, classes):
    result = check(write_folders(tmp_path / "d", folders))
    assert (result["ok"], result["recommended_model"], result["classes"]) == (True, model, classes)
    assert sum(split["images"] for split in result["splits"].values()) == sum(folders.values())


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("name", "task"), [("magnetic-tile-ad", "anomaly"), ("elpv-cls", "classification")]
)
def test_the_shared_sets_are_told_apart(name, task):
    result = check(SHARED_DATA / name)
    assert (result["ok"], result["task"]) == (True, task)


@pytest.mark.parametrize(
    "folders",
    [{"": 9}, {"train": 5, "valid": 3}, {"train/images": 5}, {"cam1": 5, "cam2": 5}, {"nok": 9}],
)
@pytest.mark.parametrize("options", [(), ("--model", "auto")])
def test_what_may_be_a_detection_set_without_labels_asks_for_the_model(tmp_path, folders, options):
    result = check(write_folders(tmp_path / "d", folders), *options)
    assert (result["task"], result["recommended_model"]) == ("detection", None)
    assert "--model anomaly" in messages(result)


def test_stray_label_files_make_it_a_detection_set(tmp_path):
    folder = write_folders(tmp_path / "d", {"ok": 8, "nok": 8})
    (folder / "nok/0.txt").write_text("0 0.5 0.5 0.1 0.1")
    assert "0.txt: This may hold labels" in messages(check(folder))


def test_a_new_home_chooses_compact_and_one_that_names_a_model_keeps_it(dataset, home):
    assert coach("init", "--model", "owlvit").exit_code == 0
    name, notes = Home().link(dataset), []
    (bare := Project(Home(), name, {})).emit = notes.append
    assert (bare.recipe.name, bool(bare.dataset)) == ("owlvit", True)
    assert "`--model auto` would train compact" in notes[0].message
    assert Project(Home(), name, {"model": "auto"}).recipe.name == "compact"
    prompted = {"model": "auto", "params": {"prompts": {"pit": "a dark hole"}}}
    assert Project(Home(), name, prompted).recipe.name == "owlvit"
    assert "stays as it is" in coach("init", "--model", "auto").stderr
    shutil.rmtree(home)
    coach("init")
    assert Project(Home(), Home().link(dataset), {}).recipe.name == "compact"


def test_check_says_when_there_will_be_no_masks(dataset):
    assert "owlvit will give none" in coach("check", dataset, "--model", "owlvit").stdout
    assert "no masks" not in coach("check", dataset).stdout
    for split in (path.parent.name for path in dataset.glob(f"*/{ANNOTATIONS}")):
        with edit_labels(dataset, split) as coco:
            for annotation in coco["annotations"]:
                del annotation["segmentation"]
    assert "it will give no masks" in coach("check", dataset, "--model", "auto").stdout


@pytest.mark.parametrize(
    ("model", "folders", "message"),
    [
        ("anomaly", {"good": 3}, "too few different ones to hold any out"),
        ("anomaly", {"good": 0}, "There are no images"),
        ("anomaly", {"nok": 9}, "is known to hold good parts"),
        ("anomaly", {"dent": 9, "pit": 9}, "list it in `good_classes`"),
        ("classifier", {"ok": 9}, "at least two class folders"),
        ("classifier", {"ok": 9, "nok": 0}, "at least two class folders"),
        ("classifier", {"ok": 1, "nok": 1}, "too few images"),
        ("classifier", {"train/ok": 5, "train/a": 5, "val/ok": 2, "val/b": 2}, "b has no training"),
    ],
)
def test_what_cannot_train_says_why(tmp_path, model, folders, message):
    assert message in messages(check(write_folders(tmp_path / "d", folders), "--model", model))


def test_a_setting_names_good_classes_and_an_ignored_class_is_left_out(tmp_path):
    folder = write_folders(tmp_path / "d", {"A-Ware": 9, "Riss": 2, "blurred": 4})
    result = check(folder, "--set", "good_classes=a-ware", "--set", "ignore=blurred")
    assert (result["task"], result["good_classes"]) == ("anomaly", ["A-Ware"])
    assert sum(split["images"] for split in result["splits"].values()) == 11
    assert "'B-Ware', which is no class" in messages(check(folder, "--set", "good_classes=B-Ware"))


def test_leaks_contradictions_and_imbalance_are_found(tmp_path):
    folder = write_folders(
        tmp_path / "d", {"train/ok": 33, "train/nok": 3, "val/ok": 2, "val/nok": 2}
    )
    shutil.copy(folder / "train/ok/0.png", folder / "train/nok/copy.png")
    result = check(folder, "--model", "classifier")
    assert {"image-in-two-classes", "imbalanced-classes"} <= {p["code"] for p in result["problems"]}
    assert result["splits"]["train"]["images"] == 35
    shutil.copy(folder / "train/ok/1.png", folder / "val/ok/leak.png")
    assert "scores would be too high" in messages(check(folder, "--model", "classifier"))


def test_mvtec_masks_are_read_and_faulty_parts_are_never_trained_on(tmp_path, home):
    folders = {"train/good": 9, "train/crack": 1, "test/good": 1, "test/crack": 1}
    folder = write_folders(tmp_path / "d", folders)
    save_mask(mask := folder / "ground_truth/crack/0_mask.png", np.eye(32, 48) * 255)
    splits = Project(Home(), "d", {}, folder).dataset.labels.splits
    assert [sum(map(one.is_faulty, one.samples)) for one in splits.values()] == [0, 1, 1]
    assert (splits["test"].has_masks, len(splits["test"].samples)) == (True, 2)
    save_mask(mask, np.eye(10) * 255)
    assert "This mask is 10 x 10, but its image is 48 x 32" in messages(check(folder))


@given(
    st.lists(st.sampled_from(["export", "Line 3", "train", "images"]), max_size=3),
    st.sets(st.sampled_from(["ok", "nok", "dent", "Riß"]), min_size=2),
    st.sampled_from(["", "/valid", "/deeper"]),
)
def test_wrappers_and_splits_are_no_classes(wrappers, classes, below):
    folders = {"/".join([*wrappers, name]) + below: name for name in classes}
    assert find_class_folders(folders, DatasetOptions()).classes == folders


@pytest.mark.parametrize(
    ("folders", "good", "faulty"),
    [
        ("pass1/good pass1/porosity pass2/good pass2/porosity", "good good", "porosity porosity"),
        ("root/iO root/Poren cap/iO cap/Poren", "iO iO", "Poren Poren"),
        ("normal/ok normal/dent dark/ok dark/dent", "ok ok", "dent dent"),
        ("accepted/good accepted/bad", "good", "bad"),
        ("ok1/good ok1/crack ok2/good", "good good", "crack"),
        ("good good_val bad", "good good", "bad"),
        ("train/good train/bad eval/good eval/bad", "good good", "bad bad"),
        ("good bad batch2/good batch2/bad", "good good", "bad bad"),
        ("good dent Lieferung/Good Lieferung/pit spät/dent", "good good", "dent dent pit"),
        ("OK/2024-03-01 OK/2024-03-02 NG/2024-03-01", "OK OK", "NG"),
        ("day1/dent day1/pit day2/dent", "", "dent dent pit"),
        ("normal normal_test abnormal", "normal normal", "abnormal"),
        ("train_ok test_ok train_dent test_dent", "ok ok", "dent dent"),
        ("good bad #recycle/good $RECYCLE.BIN/S-1 @Recycle/bad #snapshot/good", "good", "bad"),
        ("Gut Schlecht", "Gut", "Schlecht"),
        ("良品 不良品", "良品", "不良品"),
        ("OK品 NG品", "OK品", "NG品"),
        ("0_ok 1_dent", "0_ok", "1_dent"),
        ("good 1 2 label mask shift", "good", "1 2 label mask shift"),
    ],
)
def test_the_classes_are_the_folders_beside_the_good_one(tmp_path, folders, good, faulty):
    root = write_folders(tmp_path / "d", dict.fromkeys(folders.split(), 8))
    expected = ({n: 8 * names.split().count(n) for n in names.split()} for names in (good, faulty))
    assert verdicts(root) == tuple(expected)


@pytest.mark.parametrize("model", ["auto", "anomaly", "classifier"])
@pytest.mark.parametrize(
    "doubtful",
    [
        *("2024-03-01", "batch2", "pass2", "images", "New folder", "backup", "good_but_dusty"),
        *(
            "good/NG",
            "good/dent",
            "dent/normal",
            "good/crack",
            "Trash",
            "leak_test",
            "ground_truth",
        ),
    ],
)
def test_a_folder_that_may_be_no_class_is_named_with_the_settings(tmp_path, doubtful, model):
    root = write_folders(tmp_path / "d", {"good": 8, "dent": 8, doubtful: 8})
    said = messages(check(root, "--model", model))
    assert said.startswith(f"{root / doubtful}: ")
    assert all(setting in said for setting in ("good_classes", "faulty_classes", "exclude"))


@pytest.mark.parametrize(
    "folders", ["scratch", "pass/porosity pass/crack", "MT_Free MT_Crack", "no_crack crack"]
)
def test_names_of_defects_are_not_taken_as_good_parts(tmp_path, folders):
    root = write_folders(tmp_path / "d", dict.fromkeys(folders.split(), 8))
    assert "`good_classes`" in messages(check(root, "--model=anomaly"))


def test_each_of_those_settings_decides(tmp_path):
    root = write_folders(tmp_path / "d", {"good": 8, "dent": 8, "lot [7]": 8, "lot 8": 8})
    assert verdicts(root, "--set=exclude=LOT [7],lot ?") == ({"good": 8}, {"dent": 8})
    settings = "--set=good_classes=lot [7]", "--set=faulty_classes=lot 8"
    assert verdicts(root, *settings) == ({"good": 8, "lot [7]": 8}, {"dent": 8, "lot 8": 8})
    ignored = "--set=ignore=lot [7],lot 8"
    assert verdicts(root, ignored) == ({"good": 8}, {"dent": 8})


def test_batches_are_good_parts_or_classes_only_when_the_model_says_so(tmp_path):
    root = write_folders(tmp_path / "d", {"cam1": 8, "cam2": 8})
    assert verdicts(root, "--model=anomaly") == ({"good": 16}, {})
    assert verdicts(root, "--model=classifier") == ({}, {"cam1": 8, "cam2": 8})
    for first, second in (("0", "1"), ("class1", "class2")):
        root = write_folders(tmp_path / first, {first: 8, second: 8})
        assert "is known to hold good parts" in messages(check(root, "--model=anomaly"))


def test_good_parts_for_scoring_are_in_test(tmp_path):
    root = write_folders(tmp_path / "d", {"normal": 12, "normal_test": 4, "abnormal": 3})
    result = check(root)
    assert (result["task"], images_of(result)["test"]) == ("anomaly", 4)


def test_the_check_shows_what_it_understood(tmp_path):
    root = write_folders(tmp_path / "d", {"train/OK": 9, "val/OK": 3, "val/NG": 2})
    save_mask(root / "val/NG/1_mask.png", np.eye(32, 48) * 255)
    assert coach("check", root, "--draw", tmp_path / "drawn").stdout.splitlines()[:6] == [
        "Format: folders",
        "Good classes: OK (12)",
        "Faulty classes: NG (2)",
        "Images with masks: 1",
        "train: 9 images",
        "valid: 5 images",
    ]
    assert sorted(path.name for path in (tmp_path / "drawn").iterdir()) == ["1-NG.jpg", "2-OK.jpg"]
