"""Which edits make work new."""

import shutil
from dataclasses import replace

import pytest

from coach_pipeline import TrainerImage, Trm
from coach_pipeline.recipes.catalogue import BUILT_IN
from coach_pipeline.training import sources
from tests import revisions
from tests.support.helpers import read_json

TRAINER = "images/coach_trainer"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Replace some text in a copy of the trainer's sources, which stands in for them."""
    for package in ("coach_pipeline/contract", "coach_runtime"):
        shutil.copytree(sources.PACKAGE.parent / package, tmp_path / package)
    shutil.copytree(sources.IMAGES, tmp_path / "images", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(sources, "PACKAGE", tmp_path / "coach_pipeline")
    monkeypatch.setattr(sources, "IMAGES", tmp_path / "images")

    def replace_text(file, old, new):
        text = (tmp_path / file).read_text()
        assert old in text
        (tmp_path / file).write_text(text.replace(old, new))

    return replace_text


def test_no_trainers_code_has_changed_without_a_word_on_its_revision():
    record = read_json(revisions.RECORD)
    changed = revisions.unrevised(record)
    assert not changed, revisions.explain(changed)
    assert record == revisions.make_record(), "run `python -m tests.revisions`"


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        (f"{TRAINER}/loop/optimiser.py", "# With loss scaling", "# Under loss scaling", set()),
        (f"{TRAINER}/loop/optimiser.py", "Optimisers and schedules.", "Optimisers.", set()),
        (f"{TRAINER}/recipes/trm/recipe.py", "EXPLORATION = 0.1", "EXPLORATION = 0.2", {"trm"}),
        (f"{TRAINER}/detection/model.py", "zebra", "A photo of a zebra.", {"owlvit", "sam3"}),
        (f"{TRAINER}/loop/train.py", "raise Training", "raise Value", set(BUILT_IN)),
    ],
)
def test_an_edit_is_noticed_in_the_recipes_that_run_it(edit, file, old, new, stale):
    record = revisions.make_record()
    edit(file, old, new)
    assert set(revisions.unrevised(record)) == stale
    raised = {name: replace(one, revision=one.revision + 1) for name, one in BUILT_IN.items()}
    assert not revisions.unrevised(record, raised)


def test_changed_code_is_recorded_only_on_somebodys_word(edit, tmp_path, monkeypatch):
    monkeypatch.setattr(revisions, "RECORD", shutil.copy(revisions.RECORD, tmp_path / "r.json"))
    revisions.write_record(same_results=BUILT_IN)
    edit(f"{TRAINER}/recipes/trm/recipe.py", "EXPLORATION = 0.1", "EXPLORATION = 0.2")
    with pytest.raises(SystemExit, match=r"trm kept its revision.*recipe.py\n.*raise `revision`"):
        revisions.write_record(same_results=["sam3"])
    revisions.write_record(same_results=["trm"])
    assert not revisions.unrevised(read_json(revisions.RECORD))


def test_a_built_in_recipe_is_keyed_by_its_revision_and_the_libraries(edit, monkeypatch):
    before = sources.trainer_key(Trm)
    edit(f"{TRAINER}/loop/train.py", "No step has run", "No step ran")
    assert sources.trainer_key(Trm) == before
    edit("images/requirements/cuda.txt", "torch==", "torch>=")
    keys = {before, sources.trainer_key(Trm), sources.trainer_key(Trm, {"torch": "3"})}
    monkeypatch.setitem(BUILT_IN, "trm", replace(Trm, revision=Trm.revision + 1))
    assert len(keys | {sources.trainer_key(BUILT_IN["trm"])}) == 4


@pytest.mark.parametrize(
    ("file", "has_folder"), [("own.py", True), ("own.py", False), ("own/__init__.py", False)]
)
def test_another_packages_recipe_is_keyed_by_every_byte_too(
    edit, tmp_path, monkeypatch, file, has_folder
):
    path = tmp_path / "theirs" / file
    path.parent.mkdir(parents=True)
    path.write_text("prompt = 'A photo of a scratch.'")
    if not has_folder:
        monkeypatch.syspath_prepend(tmp_path / "theirs")
    image = TrainerImage("own:Trainer", tmp_path / "theirs" if has_folder else None)
    recipe = replace(Trm, name="own", image=image)
    keys = [sources.trainer_key(recipe), sources.trainer_key(replace(recipe, revision=99))]
    assert sources.trainer_key(recipe) == keys[0]
    edit(path, "scratch", "dent")
    keys.append(sources.trainer_key(recipe))
    edit(f"{TRAINER}/loop/optimiser.py", "1 - done", "1 - done / 2")
    assert len({*keys, sources.trainer_key(recipe)}) == 4
