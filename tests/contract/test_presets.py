import pytest
import torch

from coach_pipeline import ImageDataset, OwlVit, OwlVitParams, RunContext, Sam3Params, SettingsError
from coach_pipeline.contract.events import ignore
from coach_pipeline.contract.recipes.owlvit import PRESETS
from coach_pipeline.home.settings import Layer, merge_params
from coach_pipeline.stages.training import make_plan
from coach_trainer import precision
from coach_trainer.recipes import owlvit
from tests.support.helpers import coach
from tests.support.sessions import make_session

FIRST_DEFAULTS = {"num_epochs": 10, "learning_rate": 4e-4, "views": 4, "lora_layers": 2}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_holds_valid_values_and_yields_to_any_that_are_given(preset):
    expected = OwlVitParams(**PRESETS[preset] | {"views": 7}).model_dump()
    layers = [Layer("home", {"params": {"views": 7}}), Layer("set", {"params": {"preset": preset}})]
    for ordered in (layers, layers[::-1]):
        assert merge_params(ordered, OwlVitParams).model_dump() == expected | {"preset": preset}


def test_a_rank_is_never_set_in_vain():
    assert (OwlVitParams().lora_layers, OwlVitParams(lora_rank=4).lora_layers) == (0, 2)


@pytest.mark.parametrize(
    ("given", "initial", "epochs"),
    [
        ({}, None, PRESETS["balanced"]["num_epochs"]),
        ({}, "abc", PRESETS["balanced"]["warm_epochs"]),
        ({"num_epochs": 7}, "abc", 7),
        ({"num_epochs": 7, "warm_epochs": 1}, "abc", 1),
    ],
)
def test_a_warm_start_is_short_unless_told_otherwise(
    tmp_path, dataset, small_owlvit, given, initial, epochs
):
    params = OwlVitParams(**given)
    session = make_session(tmp_path / "run", params, base=small_owlvit, dataset=dataset)
    session.job.initial_sha256 = initial
    assert owlvit.recipe(session).params.num_epochs == epochs
    assert session.job.params_in_effect["num_epochs"] == epochs  # What the reports give.


def test_a_null_preset_is_refused_with_what_to_set_in_its_place(dataset, home):
    home.mkdir()
    (home / "coach.yaml").write_text("model_params: {owlvit: {preset: null}}")
    in_a_file = coach("check", dataset, "--set=model=owlvit")
    (home / "coach.yaml").write_text("")
    given = coach("check", dataset, "--set=model=owlvit", "--set=preset=null")
    for refused in (in_a_file, given):
        assert refused.exit_code == 1
        assert "In place of null, set {views: 4, lora_layers: 2, refiner_crops: 0" in refused.stderr


def test_sam3_takes_int8_features_only_with_a_frozen_vision_encoder():
    assert Sam3Params(int8_features=True).int8_features
    with pytest.raises(SettingsError, match="int8_features has no frozen layers"):
        Sam3Params(int8_features=True, lora_preset="standard")


def test_the_first_releases_runs_get_its_parameters(tmp_path, dataset, small_owlvit):
    context = RunContext(tmp_path, runner="local")
    asked = OwlVitParams(checkpoint=small_owlvit, seed=3)
    arguments = OwlVit, ImageDataset.validate(dataset), context, asked
    job = make_plan(*arguments, ignore).job
    assert job.params["refiner_crops"] > 0
    job.model_copy(update={"params": FIRST_DEFAULTS}).write(tmp_path / "job.json")
    stated = make_plan(*arguments, ignore).job.params
    assert stated.items() >= (FIRST_DEFAULTS | {"seed": 3}).items()
    assert not stated.keys() & set(OwlVitParams.added)
    read = OwlVitParams.of_job(stated)
    assert (read.refiner_crops, read.int8_features, read.warm_epochs) == (0, False, None)


@pytest.mark.parametrize(
    ("has_bf16", "width", "wanted", "expected"),
    [
        (True, 512, True, torch.bfloat16),
        (True, 64, True, None),
        (False, 512, True, None),
        (True, 512, False, None),
    ],
)
def test_a_cpu_uses_bf16_only_where_that_is_faster(monkeypatch, has_bf16, width, wanted, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    params = OwlVitParams(mixed_precision=wanted)
    assert precision.low_precision(params, torch.nn.Linear(width, width)) == expected
