import re

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coach_pipeline import (
    DatasetError,
    LoraPreset,
    OwlVitParams,
    RunContext,
    Sam3Params,
    SettingsError,
)
from coach_pipeline.cli.overrides import check_overrides, parse_assignments
from coach_pipeline.home import model_choice
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import merge_params, merge_settings, read_layer
from coach_pipeline.stages.project import Project
from tests.support.helpers import coach


@pytest.fixture
def linked(dataset):
    home = Home()
    home.create()
    return home, home.link(dataset)


def read(folder):
    layers = [read_layer(folder)]
    return merge_settings(layers), merge_params(layers, OwlVitParams)


def test_sam3_has_its_promised_defaults():
    promised = {
        "checkpoint": None,
        "num_epochs": 20,
        "batch_size": 2,
        "learning_rate": 1e-4,
        "lora_rank": 8,
        "lora_alpha": 16,
        "lora_preset": LoraPreset.LIGHT,
        "early_stop_patience": 0,
    }
    assert Sam3Params().model_dump(include=set(promised)) == promised
    assert Sam3Params(lora_preset="Full").lora_preset is LoraPreset.FULL


def test_each_layer_overrides_the_one_before(linked, dataset):
    home, name = linked
    (home.folder / "coach.yaml").write_text(
        "runner: local\ndevice: cpu\n"
        "params: {seed: 1, views: 1, batch_size: 1, prompts: {pit: hole}}"
    )
    (dataset / "coach.yaml").write_text("device: auto\nparams: {views: 2, batch_size: 2}")
    given = check_overrides(home, name, parse_assignments(["batch_size=3", "prompts.scratch=a=b"]))
    project = Project(home, name, given)
    params = project.params()
    assert (project.settings.runner, project.settings.device) == ("local", "auto")
    assert (params.seed, params.views, params.batch_size) == (1, 2, 3)
    assert params.prompts == {"pit": "hole", "scratch": "a=b"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_reads_as_people_write_it(tmp_path, encoding):
    text = "gpus: 1\nparams:\n  learning_rate: 3e-4\n  checkpoint: ./base\n"
    text += "  prompts: {no: çizik, 01: one}\n"
    (tmp_path / "coach.yaml").write_text(text, encoding, newline="\r\n")
    settings, params = read(tmp_path)
    assert (settings.gpus, params.learning_rate) == ("1", 3e-4)
    assert params.checkpoint == str(tmp_path / "base")
    assert params.prompts == {"no": "çizik", "01": "one"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("params: {num_epoch: 3}", "Unknown parameter 'num_epoch'. Did you mean 'num_epochs'?"),
        ("params: {num_epochs: 0}", "Bad parameter num_epochs='0'"),
        ("params: {num_epochs: yes}", "valid integer"),
        ("params: {learning_rate: .nan}", "learning_rate"),
        ("runer: local", "Did you mean 'runner'?"),
        ("gpus: all --privileged", "Bad setting gpus"),
        ("device: cpu\ndevice: cuda", "line 2: device is set twice"),
        ("params:\n\tseed: 1", "line 2"),
        ("model: !!python/name:os.system", "the tag tag:yaml.org,2002:python"),
        ("a: &a [1]\nb: *a", "aliases"),
        ("- model", "`key: value`"),
        ("version: 2", "Upgrade coach"),
    ],
)
def test_a_mistake_names_its_file_and_key(tmp_path, text, cause):
    (tmp_path / "coach.yaml").write_text(text)
    with pytest.raises(SettingsError, match=f"coach.yaml.*{re.escape(cause)}"):
        read(tmp_path)


WORDS = [
    "params",
    "prompts",
    "seed",
    "model",
    "checkpoint",
    ":",
    ": ",
    "\n",
    "  ",
    "=",
    ".",
    "1",
    "{",
    "}",
]
WORDS += ["[", "]", "- ", "null", "!!int ", "!!set ", "? ", "<<", "2020-13-45", '"\\0"', "é"]
TYPED = st.lists(st.sampled_from(WORDS), max_size=12).map("".join)


@given(TYPED)
def test_any_yaml_gives_settings_or_a_named_mistake(tmp_path, text):
    (tmp_path / "coach.yaml").write_text(text)
    try:
        outcome = read(tmp_path)[0].version == 1
    except SettingsError as error:
        outcome = "coach.yaml" in str(error)
    assert outcome


@given(st.lists(TYPED, max_size=3))
def test_any_assignment_gives_settings_or_a_named_mistake(linked, assignments):
    try:
        outcome = "params" in check_overrides(*linked, parse_assignments(assignments))
    except (SettingsError, click.BadParameter) as error:
        outcome = len(str(error)) > 10
    assert outcome


def test_exit_status_tells_bad_input_from_bad_usage(dataset):
    unknown = coach("train", dataset, "--set", "epochs=3", "--json")
    assert unknown.exit_code == 1
    assert "Did you mean 'num_epochs'" in unknown.stderr
    assert '"ok": false' in unknown.stdout
    assert "owlvit, sam3" in coach("train", dataset, "--model", "yolo").stderr
    assert coach("train", dataset, "--set", "epochs").exit_code == 2


@pytest.mark.parametrize(
    "options", [{"container_name": "a b"}, {"gpus": "0 -v /"}, {"device": "gpu"}]
)
def test_a_context_is_checked_at_once(options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        RunContext("run", **options)


@pytest.mark.parametrize(
    ("gpus", "fetched", "model"),
    [([], "x", "owlvit"), (["GPU 0"], None, "owlvit"), (["GPU 0"], "x", "sam3")],
)
def test_a_new_home_chooses_by_the_dataset_and_for_prompts_by_the_machine(
    home, monkeypatch, gpus, fetched, model
):
    monkeypatch.setattr(model_choice, "find_gpus", lambda: gpus)
    monkeypatch.setattr(model_choice, "find_fetched", lambda _: fetched)
    assert "with the model auto" in Home().create()
    assert merge_settings([read_layer(home)]).model == "auto"
    assert model_choice.prompted_model([read_layer(home)])[0].name == model
    assert Home().create() is None


def test_two_folders_with_one_name_stay_apart(linked, dataset):
    home, name = linked
    other = dataset.parent / "other" / "parts"
    other.mkdir(parents=True)
    assert home.link(other) not in (name, None)
    assert home.dataset(home.link(other)).resolve() == other
    assert home.link(dataset) == name


@pytest.mark.parametrize("name", ["../parts", "a/b", "a,b", "a\nb", ".hidden", ""])
def test_a_partition_key_cannot_leave_the_home(linked, name):
    with pytest.raises(DatasetError, match="cannot name a dataset"):
        linked[0].dataset(name)


def test_prompts_may_all_be_commented_out(tmp_path):
    (tmp_path / "coach.yaml").write_text("params:\n  prompts:\n    # RBC: red blood cell\n")
    assert merge_params([read_layer(tmp_path)], OwlVitParams).prompts == {}


@pytest.mark.parametrize("name", ["num_epochs", "learning_rate", "max_grad_norm", "tile_overlap"])
def test_true_is_not_a_number(name):
    with pytest.raises(SettingsError, match=f"Bad parameter {name}=True"):
        Sam3Params(**{name: True})


def test_a_parameter_among_the_settings_is_sent_to_params(home, dataset):
    for folder in (dataset, home):
        folder.mkdir(exist_ok=True)
        (folder / "coach.yaml").write_text("preset: fast")
        assert (
            f"{folder}/coach.yaml: preset is a parameter. Put it under params"
            in coach("check", dataset).stderr
        )


def test_a_home_holds_parameters_for_each_recipe(home, dataset):
    home.mkdir()
    text = "params: {num_epochs: 7}\nmodel_params: {owlvit: {preset: fast}, sam3: {num_epochs: 3}}"
    (home / "coach.yaml").write_text(text)
    owlvit, sam3 = (
        Project(Home(), "parts", {"model": m}, dataset).params() for m in ("owlvit", "sam3")
    )
    assert (owlvit.preset, owlvit.num_epochs, sam3.num_epochs) == ("fast", 7, 3)
    (home / "coach.yaml").write_text("model_params: {owlvt: {}}")
    assert "Did you mean 'owlvit'" in coach("check", dataset).stderr
