"""Answers as label sets, and what training and the sensor make of them."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from coach_pipeline.contract.labels import Annotation
from coach_pipeline.datasets.label_sets import Answer, ImageRecord, latest_records
from coach_pipeline.datasets.synthetic import write_unsorted_photos
from coach_pipeline.home.layout import Home
from coach_pipeline.labelling import answers
from coach_pipeline.sorting.photos import Photos
from coach_pipeline.stages.project import Project
from coach_pipeline.triggers.attempts import list_dataset
from coach_pipeline.triggers.watch import Watcher
from coach_runtime.errors import DatasetError
from coach_runtime.images.masks import encode_mask
from tests.stored import FORMATS
from tests.support.helpers import answer, coach, hashes_below, wait_until
from tests.support.kills import is_killed_at


class Pile:
    """Sixty synthetic photos, which are answered by their numbers."""

    def __init__(self, home, folder):
        write_unsorted_photos(folder)
        self.folder, self.home = folder, Home(home)
        self.home.create()
        self.store = self.home.labels(self.home.link(folder))
        reader = Photos(None)
        reader.add({path.name: path for path in sorted(folder.iterdir())})
        wait_until(lambda: reader.is_whole)
        self.photos = list(reader.by_sha256.values())

    def give(self, rows, kind, user="anna", by="person", outline=False, seen=None):
        label_set = answers.new_set("coach sort: photos", user, by, True)
        mask = np.zeros((360, 480), bool)
        mask[100:160, 200:280] = True
        whole = Annotation(0, (0, 0, 480, 360))
        label = Annotation(0, (200, 100, 80, 60), mask=encode_mask(mask)) if outline else whole
        records = [
            ImageRecord(
                label_set,
                replace(self.photos[row].sample, annotations=(label,) if kind else ()),
                (kind,) if kind else (),
                self.photos[row].look,
                Answer(is_left_out=not kind),
            )
            for row in rows
        ]
        return answers.save(self.store, records, seen or self.seen())

    def seen(self):
        records = latest_records(self.store.in_use())
        shas = (photo.sample.sha256 for photo in self.photos)
        return {sha256: answers.revision_of(records.get(sha256)) for sha256 in shas}

    def said(self, row):
        record = latest_records(self.store.in_use()).get(self.photos[row].sample.sha256)
        return record and (*record.names, record.label_set.added.user)

    def project(self, **overrides):
        return Project(self.home, "photos", overrides)

    def samples(self, **overrides):
        splits = self.project(**overrides).dataset.labels.splits.values()
        return {sample.file_name: sample for split in splits for sample in split.samples}


@pytest.fixture
def pile(home, tmp_path):
    return Pile(home, tmp_path / "photos")


def test_the_last_answer_wins_whoever_began_first_and_each_can_be_undone(pile):
    changes = [pile.give([0], "good"), pile.give([0], "dent", "ben"), pile.give([0], "pit")]
    changes.append(pile.give([0], "scratch"))
    assert [change.number for change in changes] == [1, 2, 3, 3]
    with pytest.raises(answers.Conflict, match="changed or withdrawn since"):
        answers.undo(pile.store, changes[1])
    for said in [("scratch", "anna"), ("pit", "anna"), ("dent", "ben"), ("good", "anna")]:
        assert pile.said(0) == said
        answers.undo(pile.store, changes.pop())
    assert (pile.said(0), answer("labels", "list")["labels"]) == (None, [])


def test_an_answer_from_an_old_view_never_replaces_another(pile):
    old = pile.seen()
    pile.give([0], "dent", "ben")
    with pytest.raises(answers.Conflict, match=r"ben has just answered synthetic_001\.jpg: dent"):
        pile.give([1, 0], "good", seen=old)
    assert (pile.said(0), pile.said(1)) == (("dent", "ben"), None)
    pile.give([0, 1], "dent", seen=old)
    assert (pile.said(0), pile.said(1)) == (("dent", "ben"), ("dent", "anna"))


def test_a_kill_loses_no_earlier_answer(pile):
    pile.give([0], "good")
    step = 0
    while is_killed_at(step, lambda: pile.give([1], "dent")):
        assert pile.said(0) == ("good", "anna")
        step += 1
    assert (step > 0, pile.said(1)) == (True, ("dent", "anna"))


def test_the_sensor_waits_until_someone_finishes(pile):
    (pile.home.folder / "coach.yaml").write_text("settle_seconds: 0")

    def changes():
        watcher = Watcher(pile.home)
        watcher.scan(["photos"])
        return [change.key for change in watcher.changes()]

    pile.give([0], "good")
    assert (changes(), list_dataset(pile.home, "photos").is_being_sorted) == ([], True)
    answers.finish(pile.store)
    (first,) = changes()
    pile.give([1], "good")
    assert changes() == [first]
    answers.finish(pile.store)
    assert changes() not in ([], [first])


def test_only_answered_photos_are_trained_on_and_found_by_their_content(pile):
    before = hashes_below(pile.folder)
    pile.give(range(10), "good")
    pile.give(range(10, 20), "good", by="model")
    pile.give([20, 21], "dent")
    pile.give([22, 0], None)
    assert (hashes_below(pile.folder), list(pile.store.folder.glob("images/*"))) == (before, [])
    (pile.folder / "unlabeled").mkdir()
    (pile.folder / "synthetic_002.jpg").rename(pile.folder / "unlabeled/renamed.jpg")
    (pile.folder / "synthetic_003.jpg").unlink()
    (pile.folder / "broken.jpg").write_text("no image")

    samples = pile.samples()
    assert samples.keys() == {
        "unlabeled/renamed.jpg",
        *(f"synthetic_{n:03}.jpg" for n in range(4, 23)),
    }
    assert [samples[f"synthetic_{n:03}.jpg"].is_corrected for n in (10, 11)] == [True, False]
    result = answer("check", pile.folder)
    assert (result["recommended_model"], result["faulty_classes"]) == ("anomaly", ["dent"])
    codes = {problem["code"] for problem in result["problems"]}
    assert codes >= {"corrupt-image", "missing-image", "unlisted-images"}

    listed = answer("labels", "list")["labels"]
    assert [(one["user"], one["labelled_by"]) for one in listed] == [
        ("anna", "person"),
        ("anna", "model"),
    ]
    answer("labels", "withdraw", "photos", 2)
    assert len(pile.samples()) == 10


def test_outlines_train_a_detector_and_a_faulty_part_with_none_is_never_good(pile):
    pile.give(range(35), "good")
    pile.give(range(34, 60), "dent", "ben")
    assert pile.project().recipe.name == "classifier"
    pile.give(range(40, 60), "dent", "ben", outline=True)
    project = pile.project()
    assert (project.recipe.name, project.dataset.classes) == ("compact", ["dent"])
    assert "6 faulty photo(s)" in str(list(project.dataset.problems))
    objects = [sample.annotations for sample in pile.samples().values()]
    assert (objects.count(()), len(objects)) == (34, 54)
    assert {(one[0].box_xywh, bool(one[0].mask)) for one in objects if one} == {
        ((200, 100, 80, 60), True)
    }

    for_anomaly = pile.samples(model="anomaly")
    (whole,) = for_anomaly["synthetic_060.jpg"].annotations
    assert (len(for_anomaly), whole.box_xywh, bool(whole.mask)) == (60, (0, 0, 480, 360), True)


def test_an_export_corrects_a_pile_and_adds_to_it(pile, tmp_path, dataset):
    pile.give(range(30), "good")
    (export := tmp_path / "export/nok").mkdir(parents=True)
    shutil.copy(pile.folder / "synthetic_001.jpg", export)
    shutil.copy(min(dataset.glob("train/*.jpg")), export / "new.jpg")
    assert coach("labels", "add", "photos", export.parent).exit_code == 0
    valid = pile.project().dataset.labels.splits["valid"]
    faulty = {sample.file_name for sample in valid.samples if valid.is_faulty(sample)}
    assert (faulty, len(pile.samples())) == ({"synthetic_001.jpg", "nok/new.jpg"}, 31)


def test_a_pile_that_gains_labels_of_its_own_is_refused(pile):
    pile.give(range(30), "good")
    (pile.folder / "good").mkdir()
    for path in pile.folder.glob("*.jpg"):
        path.rename(pile.folder / "good" / path.name)
    with pytest.raises(DatasetError, match=r"now has labels of its own too\. Withdraw the set"):
        pile.samples()


def test_the_stored_sample_of_a_set_of_answers_opens(pile):
    pile.store.folder.mkdir(parents=True)
    shutil.copy(FORMATS / "label-set-3.json", pile.store.folder / "1.json")
    (one,) = pile.store.in_use()
    assert (one.is_open, one.labels_dataset, one.labelled_by) == (True, True, "person")
    records = [(r.names, r.has_only_class, r.is_left_out) for r in one.records().values()]
    assert records == [(("good",), True, False), (("dent",), False, False), ((), False, True)]
