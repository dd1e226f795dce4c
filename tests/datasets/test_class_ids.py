"""A class keeps its id from one version to the next, and `runs compare` says what else changed."""

import json
import shutil

import pytest

from coach_pipeline.contract.labels import LabelledImages
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.project import Project
from tests.stored import RELEASE, unpack
from tests.support import layouts
from tests.support.helpers import coach, edit_labels


@pytest.fixture
def stored(home):
    """Its current model has scratch as 1 and pit as 2."""
    return unpack(RELEASE, home)


def test_a_class_that_sorts_first_moves_no_other(stored, tmp_path):
    with edit_labels(parts := stored.datasets / "parts") as coco:
        coco["categories"].append({"id": 9, "name": "dent"})
        coco["annotations"][0]["category_id"] = 9
    layouts.roboflow_voc(layouts.Source(parts.rename(tmp_path / "coco")), parts)
    labels = Project(stored, "parts", {}).dataset.labels
    assert labels.classes == ["scratch", "pit", "dent"]
    assert [split.category_ids for split in labels.splits.values()] == [[1, 2, 3]] * len(
        labels.splits
    )
    assert "changed-class-ids" not in coach("check", parts).stdout
    ignoring = Project(stored, "parts", {"ignore": ["pit"]}).dataset.labels
    assert ignoring.splits["valid"].category_ids == [1, 3]  # No class ever gets another's id.


def test_a_changed_id_of_the_datasets_own_is_warned_of(stored):
    with edit_labels(stored.datasets / "parts", "valid") as coco:
        for item, key in [
            *((c, "id") for c in coco["categories"]),
            *((a, "category_id") for a in coco["annotations"]),
        ]:
            item[key] = 7 if item[key] == 2 else item[key]
    project = Project(stored, "parts", {})
    assert any("pit from 2 to 7" in one for one in project.warnings(project.dataset.summary()))


def test_runs_compare_names_the_images_and_labels_that_changed(stored):
    first, parts = stored.all_runs("parts")[0].folder, stored.datasets / "parts"
    second = shutil.copytree(first, first.with_name("second"), symlinks=True)
    with edit_labels(parts) as coco:
        gone, changed = coco["images"].pop(), coco["annotations"][0]
        coco["annotations"] = [a for a in coco["annotations"] if a["image_id"] != gone["id"]]
        changed["bbox"][0] += 5
    (parts / "train" / gone["file_name"]).unlink()
    Project(Home(), "parts", {}).dataset.write(second / "dataset.json")
    name = LabelledImages.read(first / "dataset.json").classes[changed["category_id"] - 1]
    (data,) = json.loads(coach("runs", "compare", first, second, "--json").stdout)["data_changes"]
    relabelled, removed = data["images"]
    assert (relabelled["change"], relabelled["labels_added"], relabelled["labels_removed"]) == (
        "relabelled",
        {name: 1},
        {name: 1},
    )
    assert (removed["change"], removed["file"]) == ("removed", gone["file_name"])
    assert (
        "1 relabelled in train, 1 added in train" in coach("runs", "compare", second, first).stdout
    )
