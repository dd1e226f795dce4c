"""Operators' marks, in a home that the last release made."""

import json
import shutil

import dagster as dg
import pytest

from coach_pipeline.accounts import user_name
from coach_pipeline.definitions import defs
from coach_pipeline.labelling.batches import Batch
from coach_pipeline.labelling.marks import MarkReview, adopt_marks
from coach_pipeline.stages.project import Project
from coach_pipeline.triggers.attempts import list_dataset
from coach_runtime.station.marks import Marks
from tests.stored import FORMATS, LINE, RELEASE, unpack
from tests.support.helpers import coach, hashes_below

RELEASED_MARK = "ok-02fca2a900a1b489"


@pytest.fixture
def stored(home):
    return unpack(LINE, home)


def listed(command, *options):
    (rows,) = json.loads(coach("labels", command, "--json", *options).stdout).values()
    return rows


def mark(home, name, verdict, number=0, by="anna"):
    """Mark one of the line's images, and return the mark's id."""
    image = (home.folder / f"line/dim/{number:02}.jpg").read_bytes()
    marks = Marks(home.inspections(name))
    marks.add(image, ".jpg", verdict, by)
    return next(one.id for one in marks.all() if one.image.read_bytes() == image)


def used_as(home, name, id_):
    """The split and class that the next training would give a mark's image."""
    return [
        (split_name, split.class_of(sample))
        for split_name, split in Project(home, name, {}).dataset.labels.splits.items()
        for sample in split.samples
        if sample.sha256.startswith(id_.partition("-")[2])
    ]


def tick():
    with dg.DagsterInstance.ephemeral() as instance:
        context = dg.build_sensor_context(instance, definitions=defs)
        return defs.resolve_sensor_def("inspection_logs").evaluate_tick(context)


@pytest.mark.parametrize(
    ("name", "verdict", "place"),
    [
        ("plates", "ok", ("train", "good")),
        ("plates", "nok", ("valid", "nok")),
        ("sorted", "nok", ("train", "spot")),
    ],
)
def test_a_mark_is_no_label_until_a_person_accepts_it(stored, name, verdict, place):
    before = list_dataset(stored, name).content()
    id_ = mark(stored, name, verdict)
    assert f"1 mark(s) of {name} wait" in tick().skip_message
    assert (list_dataset(stored, name).content(), used_as(stored, name, id_)) == (before, [])
    (row,) = listed("marks")
    assert (row["mark"], row["class"], row["marked_by"]) == (id_, place[1], "anna")
    assert row["image"] in coach("labels", "marks").stdout

    assert "as set 2" in coach("labels", "accept", name, id_).stdout
    assert list_dataset(stored, name).content() != before
    assert (used_as(stored, name, id_), listed("marks")) == ([place], [])
    added = listed("list", name)[-1]
    assert (added["marked_by"], added["user"]) == ("anna", user_name())


def test_a_mark_that_changed_since_it_was_listed_is_not_accepted(stored):
    seen, other = mark(stored, "sorted", "nok"), mark(stored, "sorted", "nok", 1)
    changed = mark(stored, "sorted", "ok", by="\x1b[2Jben")
    assert f"has no mark '{seen}'" in coach("labels", "accept", "sorted", other, seen).stderr
    waiting = {(row["mark"], row["marked_by"]) for row in listed("marks")}
    assert waiting == {(changed, "[2Jben"), (other, "anna")}
    assert coach("labels", "accept", "sorted").exit_code == 2


def test_each_change_of_mind_waits_and_the_last_accepted_one_holds(stored):
    for verdict, class_name in (("nok", "spot"), ("ok", "ok"), ("nok", "spot")):
        id_ = mark(stored, "sorted", verdict)
        assert coach("labels", "accept", "sorted", "--all").exit_code == 0
        assert used_as(stored, "sorted", id_) == [("train", class_name)]
    assert "No mark of sorted is waiting" in coach("labels", "accept", "sorted", "--all").stderr


def test_only_the_homes_setting_accepts_marks_and_never_one_that_was_turned_down(stored):
    rejected, kept = mark(stored, "plates", "ok"), mark(stored, "plates", "ok", 1)
    assert coach("labels", "reject", "plates", rejected).exit_code == 0
    assert "it was rejected" in coach("labels", "accept", "plates", rejected).stderr
    leading = [one.image for one in MarkReview(stored, "plates").waiting()]
    assert [f"ok-{path.stem}" for path in leading] == [kept]

    (stored.datasets / "plates/coach.yaml").write_text("accept_marks: true")
    assert adopt_marks(stored, "plates") == 0
    assert "Set it in the home's" in coach("check", stored.datasets / "plates").stderr
    (stored.folder / "coach.yaml").write_text("accept_marks: true")
    tick()
    decided = {row["mark"]: (row["state"], row["decided_by"]) for row in listed("marks", "--all")}
    assert decided[kept] == ("accepted", "automatic")
    assert decided[rejected] == ("rejected", user_name())

    coach("labels", "withdraw", "plates", 2)
    assert adopt_marks(stored, "plates") == 0
    assert {mark(stored, "plates", "ok", n) for n in (0, 1)} == {rejected, kept}
    assert adopt_marks(stored, "plates") == 2


def test_a_mark_stops_waiting_once_its_image_is_labelled(stored, tmp_path):
    mark(stored, "sorted", "ok")
    (tmp_path / "batch/spot").mkdir(parents=True)
    shutil.copy(stored.folder / "line/dim/00.jpg", tmp_path / "batch/spot")
    assert coach("labels", "add", "sorted", tmp_path / "batch").exit_code == 0
    assert [row["state"] for row in listed("marks", "sorted", "--all")] == ["labelled"]


def test_a_damaged_image_is_named_and_holds_up_no_other(stored):
    Marks(stored.inspections("plates")).add(b"no picture", ".jpg", "nok")
    mark(stored, "plates", "nok")
    before = hashes_below(stored.labels("plates").folder / "images")
    assert "Reject the mark" in coach("labels", "accept", "plates", "--all").stderr
    assert hashes_below(stored.labels("plates").folder / "images") == before
    (stored.folder / "coach.yaml").write_text("accept_marks: true")
    assert adopt_marks(stored, "plates") == 1


def test_a_detectors_mark_needs_outlines(home):
    stored = unpack(RELEASE, home)
    image = min(stored.datasets.glob("parts/valid/*.jpg")).read_bytes()
    Marks(stored.inspections("parts")).add(image, ".jpg", "nok")
    assert "coach sort parts" in coach("labels", "accept", "parts", "--all").stderr
    assert [(row["state"], row["class"]) for row in listed("marks")] == [("waiting", None)]


def test_the_releases_mark_label_sets_and_batch_open_whole(stored):
    (row,) = listed("marks", "--all")
    facts = [row[key] for key in ("mark", "marked_by", "state", "decided_by", "set")]
    assert facts == [RELEASED_MARK, "unknown", "accepted", "automatic", 1]
    assert used_as(stored, "plates", RELEASED_MARK) == [("train", "good")]
    sets = [(one["dataset"], one["images"], one["state"]) for one in listed("list")]
    assert sets == [("plates", 1, "in use"), ("sorted", 2, "in use")]
    assert all(sample.read() for sample in stored.labels("sorted").sets()[0].samples)

    batch = stored.batches("plates") / "1"
    assert len(Batch.read(batch / "batch.json").reasons) == 3
    assert "3 images" in coach("labels", "add", "plates", batch).stdout

    (stored.labels("plates").folder / "1.json").unlink()  # As if no sensor had run.
    assert coach("labels", "accept", "plates", RELEASED_MARK).exit_code == 0


def test_the_stored_samples_of_todays_formats_open(stored):
    def facts():
        (row,) = listed("marks", "--all")
        return row["marked_by"], row["marked"], row["state"], row["decided_by"]

    records, labels = stored.inspections("plates") / "marks", stored.labels("plates").folder
    records.mkdir()
    shutil.copy(FORMATS / "mark-1.json", records / "02fca2a900a1b489-ok.json")
    shutil.copy(FORMATS / "label-set-2.json", labels / "1.json")
    assert facts() == ("anna", "2026-01-01T08:00:00Z", "accepted", "ben@office")
    assert listed("list", "plates")[0]["marked_by"] == "anna"
    (labels / "1.json").unlink()
    shutil.copy(FORMATS / "rejected-marks-1.json", labels / "rejected-marks.json")
    assert facts()[2:] == ("rejected", "ben@office")
