"""The recipe that is not a detector, through the same assets."""

import json
import random
import re

import pytest

from coach_pipeline import InputError, ModelError, OwlVit, Trm, TrmParams
from coach_pipeline.recipes.catalogue import BUILT_IN
from coach_trainer.loop import Loop
from coach_trainer.recipes.trm.recipe import TrmTrainer
from tests.support.helpers import ROOT, TINY_TRM, coach, read_json, train
from tests.support.sessions import make_session


@pytest.fixture(scope="module")
def shifts(tmp_path_factory):
    """Rows of two to six ids, to be answered with all but the first."""
    folder, chance = tmp_path_factory.mktemp("shifts"), random.Random(0)
    rows = sorted({tuple(chance.choices(range(8), k=chance.randint(2, 6))) for _ in range(2000)})
    chance.shuffle(rows)
    for name, part in (("valid", rows[:100]), ("train", rows[100:])):
        lines = [json.dumps({"input_ids": row, "target_ids": row[1:]}) for row in part]
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory, shifts):
    params = TINY_TRM | {"width": 32, "num_epochs": 4, "mixer": "attention"}
    return train(shifts, tmp_path_factory.mktemp("home"), model="trm", **params)


@pytest.mark.podman
def test_the_onnx_model_answers_unseen_inputs_of_any_length(trained, shifts):
    valid = [json.loads(line) for line in (shifts / "valid.jsonl").read_text().splitlines()]
    model = Trm.load(trained.folder)
    answers = model.infer_batch(line["input_ids"] for line in valid)
    right = sum(answer == line["target_ids"] for answer, line in zip(answers, valid, strict=True))
    metrics = trained.result["metrics"]
    assert metrics["exact_match"] == right / len(valid) >= 0.9
    assert [row["recursions"] for row in metrics["by_recursions"]] == [1, 2, 4]
    assert [model.infer(line["input_ids"]) for line in valid[:9]] == answers[:9]
    assert read_json(trained.folder / "model.json")["parity"]["confidence_difference"] < 1e-4
    assert read_json(trained.folder / "training.json")["results"]["tokens_per_second"] > 0


@pytest.mark.podman
def test_a_graph_that_disagrees_fails_the_parity_check(trained, tmp_path):
    for name in ("model.onnx", "model.onnx_data", "dataset.json"):
        (tmp_path / name).write_bytes((trained.folder / name).read_bytes())
    reference = read_json(trained.folder / "reference.json")
    reference["first_confidences"][0][0] += 0.01
    reference["answers"].reverse()
    (tmp_path / "reference.json").write_text(json.dumps(reference))
    model = Trm.load(trained.folder, precision="fp32")
    valid = Trm.task.read_splits(tmp_path / "dataset.json")["valid"]
    parity = Trm.task.check_parity(tmp_path, model, valid, lambda: Trm.task.predict(model, valid))
    assert len(parity.faults) == 2


@pytest.mark.podman
def test_predict_answers_json_lines(trained, tmp_path):
    (asked := tmp_path / "asked.jsonl").write_text('{"input_ids": [1, 2, 3, 4, 5]}')
    answer = json.loads(coach("predict", trained.folder, asked).stdout)
    assert answer == {"input_ids": [1, 2, 3, 4, 5], "output_ids": [2, 3, 4, 5]}
    assert "one of the inputs" in coach("predict", trained.folder, asked, "--out", asked).stderr


@pytest.mark.podman
@pytest.mark.parametrize("ids", [[], [8], [-1], [1] * 7, [[1]], "123", None, [1.5]])
def test_ids_that_the_model_cannot_take_are_refused(trained, ids):
    with pytest.raises(InputError, match="1 to 6 ids, each from 0 to 7"):
        Trm.load(trained.folder).infer(ids)


@pytest.mark.podman
def test_another_recipe_refuses_the_folder(trained):
    with pytest.raises(ModelError, match="a model of trm"):
        OwlVit.load(trained.folder)


def test_an_example_stops_recursing_once_it_halts(tmp_path, sudoku):
    params = TrmParams(**TINY_TRM | {"batch_size": 100})
    recipe = TrmTrainer(make_session(tmp_path, params, dataset=sudoku))
    sizes = []
    recipe.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    loop = Loop(recipe, tmp_path)
    loop.train_step()
    assert sizes == [100, 100]
    recipe.model.halting.bias.data.fill_(9)
    loop.train_step()
    assert sizes[-2] == 100
    assert 0 < sizes[-1] < 20  # Only those that explore.


def test_no_code_asks_for_a_recipes_name():
    names = "|".join(BUILT_IN)
    asks = re.compile(rf"""(==|!=|\bin|\bcase) [(\[{{]?["']({names})["']""")
    sources = [*ROOT.glob("coach_pipeline/**/*.py"), *ROOT.glob("images/**/*.py")]
    sources.remove(ROOT / "coach_pipeline/contract/migrations.py")  # Of certain recipes' jobs.
    assert [path for path in sources if asks.search(path.read_text())] == []
