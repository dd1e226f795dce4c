"""`coach labels`, as far as the dataset that the next training would get."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from coach_pipeline.datasets.synthetic import write_sorted_parts, write_synthetic_scratches
from coach_pipeline.home.layout import Home
from coach_pipeline.outputs import MODEL_LABELLED
from coach_pipeline.stages.project import Project
from coach_pipeline.triggers.attempts import list_dataset
from coach_runtime.storage import file_sha256
from tests.stored import LINE, unpack
from tests.support import layouts
from tests.support.helpers import ANNOTATIONS, coach, edit_labels, hashes_below, read_json


@pytest.fixture
def parts(home):
    (home / "datasets").mkdir(parents=True, exist_ok=True)
    write_synthetic_scratches(home / "datasets/parts", train=4, valid=3)
    return home / "datasets/parts"


@pytest.fixture
def new(parts, tmp_path):
    """Labels for three images, which lie in the dataset's unlabeled/ too."""
    write_synthetic_scratches(folder := tmp_path / "new", train=3, valid=0, seed=7)
    shutil.rmtree(folder / "valid")
    (parts / "unlabeled").mkdir()
    with edit_labels(folder) as coco:
        for image in coco["images"]:
            name = f"né {image['id']}.jpg"
            shutil.copy(
                (folder / "train" / image["file_name"]).rename(folder / "train" / name),
                parts / "unlabeled",
            )
            image["file_name"] = name
    return folder


def labels_of(name="parts", **settings):
    return Project(Home(), name, settings).dataset.labels


def objects_in(split):
    return {
        (sample.sha256, split.classes[a.label], *map(round, a.box_xywh))
        for sample in split.samples
        for a in sample.annotations
    }


def add(export, *options, name="parts"):
    return coach("labels", "add", name, export, *options)


@pytest.mark.parametrize("with_images", [True, False])
@pytest.mark.parametrize(
    "layout",
    [layouts.cvat, layouts.label_studio, layouts.roboflow_yolo, layouts.darknet, layouts.voc],
    ids=lambda layout: layout.__name__,
)
def test_any_format_joins_train_and_the_dataset_stays_as_it_is(
    parts, new, tmp_path, layout, with_images
):
    before, files = labels_of(), hashes_below(parts)
    layout(layouts.Source(new), export := tmp_path / "export")
    for image in () if with_images else list(export.rglob("*.jpg")):
        image.unlink()
    done = add(shutil.make_archive(tmp_path / "task 1", "zip", export))
    assert done.exit_code == 0, done.stderr
    shutil.rmtree(export)
    after, truth = labels_of(), read_json(new / "train" / ANNOTATIONS)["annotations"]
    added = objects_in(after.splits["train"]) - objects_in(before.splits["train"])
    expected = [(["scratch", "pit"][a["category_id"] - 1], *a["bbox"]) for a in truth]
    for ours, theirs in zip(sorted(one[1:] for one in added), sorted(expected), strict=True):
        assert (ours[0], ours[1:]) == (theirs[0], pytest.approx(theirs[1:], abs=0.6))
    assert (after.splits["valid"], hashes_below(parts)) == (before.splits["valid"], files)


def test_a_set_is_listed_wakes_the_sensor_and_can_be_withdrawn(parts, new):
    def state():
        return Project(Home(), "parts", {}).dataset.fingerprint, list_dataset(
            Home(), "parts"
        ).content()

    before = state()
    assert "Added set 1 to parts: 3 images" in add(new / "train" / ANNOTATIONS).stdout
    assert not set(before) & set(state())
    assert json.loads(coach("check", parts, "--json").stdout)["splits"]["train"]["images"] == 7
    assert coach("labels", "withdraw", "parts", 1).exit_code == 0
    (listed,) = json.loads(coach("labels", "list", "--json").stdout)["labels"]
    assert (listed["state"], listed["images"], state()[0]) == ("withdrawn", 3, before[0])
    assert "withdrawn before" in coach("labels", "withdraw", "parts", 1).stderr
    assert "Added set 2" in add(new).stdout


def test_mistakes_are_named_and_change_nothing(parts, new, home):
    assert add(new).exit_code == 0
    stored, path = hashes_below(home / "labels"), new / "train" / ANNOTATIONS
    whole = path.read_text()
    for text, words in (
        (whole, "was added before, as set 1"),
        (whole.replace('"pit"', '"pitt"'), "Unknown class 'pitt'. Did you mean 'pit'?"),
        (whole.replace("1.jpg", "9.jpg"), "9.jpg"),
        (whole[:-9], "not valid JSON"),
    ):
        path.write_text(text)
        for export in (new, path):
            refused = add(export)
            assert (refused.exit_code, words in refused.stderr) == (1, True), refused.stderr
            assert ("Nothing has changed" in refused.stderr, "/export/" in refused.stderr) == (
                True,
                False,
            )
    assert "Did you mean 'parts'" in add(new, name="prats").stderr
    assert "does not exist" in add(new / "absent").stderr
    assert hashes_below(home / "labels") == stored


def test_labels_that_are_still_a_models_are_warned_of(parts, new):
    with edit_labels(new) as coco:
        coco.pop("info", None)
        coco["info"] = {"description": MODEL_LABELLED}  # Last, as `coach prelabel` writes it.
    assert "still marked as model-labelled" in add(new / "train").stderr


def test_a_new_class_gets_the_next_id(parts, new):
    with edit_labels(new) as coco:
        coco["categories"][0]["name"] = "dent"
    assert add(new, "--new-class", "dent").exit_code == 0
    labels = labels_of()
    assert (labels.classes, labels.splits["valid"].category_ids) == (
        ["scratch", "pit", "dent"],
        [1, 2, 3],
    )


def test_corrected_labels_replace_the_datasets_own(parts, tmp_path):
    coco = read_json(parts / "train" / ANNOTATIONS)
    coco["images"], coco["annotations"] = coco["images"][:1], []
    (export := tmp_path / "fixed.json").write_text(json.dumps(coco))
    assert add(export).exit_code == 0
    train = labels_of().splits["train"].samples
    assert (len(train), [s.file_name for s in train if not s.annotations]) == (
        4,
        ["synthetic_train_001.jpg"],
    )


def test_nothing_that_valid_has_is_trained_on(parts, new):
    held_out = Image.open(parts / "valid/synthetic_valid_001.jpg")
    held_out.save(new / "train/né 1.jpg", "PNG")
    held_out.save(new / "train/né 2.jpg", quality=70)
    done = add(new)
    assert ("valid or test has them" in done.stderr, ": 1 images" in done.stdout) == (True, True)
    assert "no image to train on" in add(parts / "valid").stderr
    shutil.copy(new / "train/né 3.jpg", parts / "valid/synthetic_valid_002.jpg")  # Afterwards.
    assert len(labels_of().splits["train"].samples) == 4
    assert "né 3.jpg is also in valid" in coach("check", parts).stdout


def test_corrections_are_never_held_out(parts, new):
    shutil.rmtree(parts / "valid")
    before = labels_of(valid_share=0.5).splits["valid"]
    assert add(new).exit_code == 0
    assert labels_of(valid_share=0.5).splits["valid"] == before


def test_corrections_that_are_left_in_unlabeled_are_named_until_they_are_added(parts, new):
    shutil.copy(new / "train" / ANNOTATIONS, parts / "unlabeled/prelabels.coco.json")
    assert "coach labels add" in coach("check", parts).stdout
    assert add(parts / "unlabeled").exit_code == 0
    assert "coach labels add" not in coach("check", parts).stdout


@pytest.fixture
def sorted_parts(home):
    write_sorted_parts(home / "datasets/sorted", 8)
    return home / "datasets/sorted"


def corrected_classes(**settings):
    train = labels_of("sorted", **settings).splits["train"]
    return [train.class_of(s) for s in train.samples if str(s.id).startswith("corrected/")]


def test_sorted_parts_take_folders_or_outlines(sorted_parts, new, tmp_path):
    lone = tmp_path / "batch/scrach"
    lone.mkdir(parents=True)
    shutil.copy(new / "train/né 1.jpg", lone)
    assert "Unknown class 'scrach'" in add(lone.parent, name="sorted").stderr
    assert add(lone.rename(lone.with_name("good")), name="sorted").exit_code == 0
    assert corrected_classes() == ["ok"]
    assert "needs outlines" in add(sorted_parts).stderr
    with edit_labels(new) as coco:
        coco["categories"] = [{"id": n, "name": name} for n, name in ((1, "defect"), (2, "nok"))]
    assert add(new, name="sorted").exit_code == 0
    assert (corrected_classes(), corrected_classes(model="anomaly")) == (["nok"] * 3, [])


def copy_to(folder, *images):
    folder.mkdir(parents=True, exist_ok=True)
    for image in images:
        shutil.copy(image, folder)
    return folder.parent


def test_sorted_images_that_have_these_labels_already_are_refused(sorted_parts, new, tmp_path):
    first, second, _ = sorted(new.glob("train/*.jpg"))
    both = copy_to(tmp_path / "both/nok", first, second)
    assert add(both, name="sorted").exit_code == 0
    for again in (both, copy_to(tmp_path / "one/nok", first)):
        refused = add(again, name="sorted")
        assert (refused.exit_code, "added before, as set 1" in refused.stderr) == (1, True)
    assert add(copy_to(tmp_path / "slip/ok", first), name="sorted").exit_code == 0
    assert "Added set 3" in add(both, name="sorted").stdout  # It undoes the slip.
    coach("labels", "withdraw", "sorted", 1)
    assert corrected_classes() == ["nok", "nok"]
    assert "one image in two classes" in add(copy_to(both / "ok", first), name="sorted").stderr


def test_the_releases_copies_of_a_set_are_withdrawn_with_it(home):
    store = unpack(LINE, home).labels("sorted")
    assert "added before, as set 1" in add(home / "line/corrected", name="sorted").stderr
    copy = read_json(store.folder / "1.json") | {"number": 2}
    (store.folder / "2.json").write_text(json.dumps(copy))
    assert corrected_classes() == ["spot", "spot"]
    assert "So are its copies: 2" in coach("labels", "withdraw", "sorted", 1).stdout
    assert corrected_classes() == []


def places_of(image, name="plates", **settings):
    """The split and class of each copy of an image that the next training would get."""
    sha256 = file_sha256(image)
    return [
        (split_name, split.classes[sample.annotations[0].label])
        for split_name, split in labels_of(name, **settings).splits.items()
        for sample in split.samples
        if sample.sha256 == sha256
    ]


def test_anomaly_validates_on_faulty_parts_of_any_name(home, tmp_path):
    unpack(LINE, home)
    escape, dent, spot = (home / f"line/dim/0{n}.jpg" for n in range(3))
    assert add(copy_to(tmp_path / "a/nok", escape), name="plates").exit_code == 0
    assert add(copy_to(tmp_path / "b/spot", spot), name="plates").exit_code == 0
    assert "Did you mean 'good'" in add(copy_to(tmp_path / "e/goood", dent), name="plates").stderr
    assert add(copy_to(tmp_path / "c/dent", dent), name="plates").exit_code == 0
    assert [*places_of(escape), *places_of(spot), *places_of(dent)] == [
        ("valid", "nok"),
        ("valid", "spot"),
        ("valid", "dent"),
    ]
    assert add(copy_to(tmp_path / "d/good", escape), name="plates").exit_code == 0
    assert places_of(escape) == [("train", "good")]


def test_anomaly_keeps_a_faulty_part_that_looks_like_a_held_out_good_one(home, tmp_path):
    unpack(LINE, home)
    twin = tmp_path / "twin.png"
    with Image.open(home / "datasets/plates/valid/good/00.jpg") as image:
        image.putpixel((9, 9), 0)
        image.save(twin)
    assert "their like" in add(copy_to(tmp_path / "a/good", twin), name="plates").stderr
    assert add(copy_to(tmp_path / "b/nok", twin), name="plates").exit_code == 0
    assert places_of(twin) == [("valid", "nok")]


def test_a_training_image_that_is_corrected_to_faulty_is_no_longer_learnt(home, tmp_path):
    unpack(LINE, home)
    image = home / "datasets/plates/train/good/00.jpg"
    assert add(copy_to(tmp_path / "a/nok", image), name="plates").exit_code == 0
    assert places_of(image) == [("valid", "nok")]
    shutil.copy(image, home / "datasets/plates/test/spot/again.jpg")
    assert places_of(image) == [("test", "spot")]


@pytest.mark.parametrize(("name", "faulty"), [("plates", "nok"), ("sorted", "spot")])
def test_a_correction_reaches_the_valid_split_that_coach_made(home, tmp_path, name, faulty):
    unpack(LINE, home)
    users_own = min(home.glob(f"datasets/{name}/valid/[go]*/*"))
    assert "valid or test has" in add(copy_to(tmp_path / "a/nok", users_own), name=name).stderr
    shutil.rmtree(home / "datasets" / name / "valid")
    before = labels_of(name, valid_share=0.5).splits["valid"]
    (home / "coach.yaml").write_text("valid_share: 0.5")
    image = next(Path(s.path) for s in before.samples if not before.is_faulty(s))
    assert add(copy_to(tmp_path / "b/nok", image), name=name).exit_code == 0
    assert places_of(image, name) == [("valid", faulty)]
    after = labels_of(name).splits["valid"]
    assert {s.sha256 for s in after.samples} == {s.sha256 for s in before.samples}


def test_corrections_that_leave_no_good_part_to_learn_are_refused(home, tmp_path):
    stored = unpack(LINE, home)
    export = copy_to(tmp_path / "a/nok", *home.glob("datasets/plates/train/good/*"))
    assert "could not be trained" in add(export, name="plates").stderr
    assert len(stored.labels("plates").sets()) == 1
