"""Which edits make work new."""

import shutil
from dataclasses import replace

import pytest

from coach_pipeline import OwlVit, TrainerImage, Trm
from coach_pipeline.execution import sources
from coach_pipeline.recipes.catalogue import BUILT_IN

TRAINER = "images/coach_trainer"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name, folder in (("PACKAGE", "coach_pipeline"), ("IMAGES", "images")):
        shutil.copytree(getattr(sources, name), tmp_path / folder)
        monkeypatch.setattr(sources, name, tmp_path / folder)
    return tmp_path


@pytest.mark.parametrize(
    ("file", "old", "new", "retrained"),
    [
        (f"{TRAINER}/loop/optimiser.py", "# With loss scaling", "# Under loss scaling", set()),
        (f"{TRAINER}/loop/optimiser.py", "Optimisers and schedules.", "Optimisers.", set()),
        (f"{TRAINER}/loop/train.py", "No step has run", "No step ran", set()),
        (f"{TRAINER}/loop/steering.py", "Paused after", "Halted after", set()),
        (f"{TRAINER}/detection/recipe.py", "Writing the ONNX graph", "Saving the graph", set()),
        ("coach_pipeline/contract/params.py", "Passes over the", "Passes through the", set()),
        ("coach_pipeline/tasks/detection/suspects.py", "= 500", "= 600", set()),
        (f"{TRAINER}/recipes/trm/recipe.py", "EXPLORATION = 0.1", "EXPLORATION = 0.2", {"trm"}),
        (f"{TRAINER}/recipes/owlvit.py", "CLASS_WEIGHT = 2.0", "CLASS_WEIGHT = 3.0", {"owlvit"}),
        (f"{TRAINER}/detection/prompts.py", "zebra", "yak", {"owlvit", "sam3"}),
        (f"{TRAINER}/loop/optimiser.py", "1 - done", "1 - done / 2", set(BUILT_IN)),
        ("images/requirements/cuda.txt", "torch==", "torch>=", set(BUILT_IN)),
    ],
)
def test_only_code_that_a_recipe_runs_retrains_it(checkout, file, old, new, retrained):
    before = {name: sources.trainer_key(recipe) for name, recipe in BUILT_IN.items()}
    text = (checkout / file).read_text()
    assert old in text
    (checkout / file).write_text(text.replace(old, new))
    assert {n for n, r in BUILT_IN.items() if sources.trainer_key(r) != before[n]} == retrained


def test_another_packages_files_all_count_but_for_their_prose(tmp_path):
    recipe = replace(Trm, image=TrainerImage("own:Trainer", tmp_path))

    def key(code, other="FROM x"):
        (tmp_path / "own.py").write_text(code)
        (tmp_path / "Containerfile").write_text(other)
        return sources.trainer_key(recipe)

    code = "pattern = 'b h w -> b'\nprompt = 'a photo of a {}'\n"
    assert key(code) == key(f"# Why.\n{code}") != sources.trainer_key(OwlVit)
    edits = [code.replace("-> b", "-> h"), code.replace("photo", "scan")]
    assert len({key(code), key(code, "FROM y"), *map(key, edits)}) == 4
