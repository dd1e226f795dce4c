"""What a coach.yaml that comes with a dataset may change, and how long goals last."""

import json
from dataclasses import replace

import pytest

from coach_pipeline.home import goals
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.project import Project
from coach_runtime.models.manifest import Manifest
from tests.stored import LINE, unpack
from tests.support.helpers import coach
from tests.support.pictures import write_folders


def project_with(home, own, theirs, given=None, goals_from=None):
    (home / "datasets/parts").mkdir(parents=True, exist_ok=True)
    (home / "coach.yaml").write_text(json.dumps(own))
    (home / "datasets/parts/coach.yaml").write_text(json.dumps(theirs))
    return Project(Home(), "parts", given or {}, goals_from=goals_from)


@pytest.mark.parametrize(
    ("own", "theirs", "in_effect"),
    [
        ({}, {"runner": "local"}, "auto"),
        ({}, {"image": "example.org/trainer"}, None),
        ({"memory": "8g"}, {"memory": "900g"}, "8g"),
        ({"gpus": "0"}, {"gpus": "all"}, "0"),
        ({"promote": False}, {"promote": True}, False),
        ({}, {"min_score": 0}, 0.05),
        ({}, {"score_floor": 0}, 0.5),
        ({}, {"class_margin": 1}, 0.05),
        ({"allow": ["lost_masks"]}, {"allow": ["lost_masks", "missed_goal"]}, ["lost_masks"]),
        ({}, {"false_reject_rate": 0.6}, 0.05),
        ({}, {"goal": "escapes <= 90%"}, None),
        ({"goal": "escapes <= 1%"}, {"goal": None}, "escapes <= 1%"),
        ({"goal": "recall >= 0.9"}, {"goal": "recall >= 0.5"}, "recall >= 0.9"),
        ({"goal": "recall >= 0.9"}, {"goals": {"pit": "f1"}}, {}),
        (
            {"goal": "escapes <= 1%"},
            {"goal": "false_rejects <= 2%"},
            "escapes <= 1% and false_rejects <= 2%",
        ),
    ],
)
def test_a_dataset_cannot_loosen_the_gate_or_choose_where_it_trains(home, own, theirs, in_effect):
    project, (name,) = project_with(home, own, theirs), theirs
    (warning,) = project.layers[1].ignored
    assert getattr(project.settings, name) == in_effect
    assert all(words in warning for words in ("datasets/parts/coach.yaml", name, "--set"))
    assert getattr(project_with(home, own, {}, theirs).settings, name) == theirs[name]


def test_a_dataset_can_tighten_it(home):
    theirs = {
        "promote": False,
        "min_score": 0.5,
        "score_floor": 0.9,
        "class_margin": 0,
        "allow": [],
    }
    theirs |= {"goal": "Escapes <= 0,5 %", "false_reject_rate": 0.1, "rules": {"min_size": 4}}
    project = project_with(home, {"allow": ["missed_goal"], "goal": "escapes <= 1%"}, theirs)
    assert project.settings.model_dump(include=set(theirs), exclude_unset=True) == theirs
    assert not project.layers[1].ignored


def test_check_says_what_it_ignores(home, dataset):
    (dataset / "coach.yaml").write_text("runner: local")
    assert "may not choose where it trains" in coach("check", dataset).stderr


def model_made(home, own, given):
    """The manifest of a model that was trained with those settings."""
    project = project_with(home, own, {}, given)
    fields = goals.as_fields(goals.goals_of(project.settings), project._goals_in_files)
    return Manifest("compact", {}, {}, {}, json.loads(json.dumps(fields)))


STRICT = {"goal": "escapes <= 1%", "rules": {"min_size": 5}}


@pytest.mark.parametrize(
    ("then", "now", "expected"),
    [
        (({}, STRICT), ({}, {}), STRICT),
        (({}, STRICT), ({}, {"goal": None, "rules": None}), {}),
        (({}, STRICT), ({"goal": "f1"}, {}), STRICT | {"goal": "f1"}),
        (
            ({}, STRICT),
            ({}, {"rules": {"min_area": 9}}),
            STRICT | {"rules": {"min_size": 5, "min_area": 9}},
        ),
        (({"goal": "f1"}, STRICT), ({"goal": "f1"}, {}), STRICT),
        (({"goal": "f1"}, {"goal": None}), ({"goal": "f1"}, {}), {}),
        ((STRICT, {}), ({}, {}), {}),
    ],
)
def test_goals_and_rules_last_until_someone_changes_them(home, then, now, expected):
    project = project_with(home, now[0], {}, now[1], goals_from=model_made(home, *then))
    assert goals.goals_of(project.settings) == expected


def test_a_released_models_rules_last_too(home):
    released = replace(model_made(home, {}, {}), fields={"rules": {"min_size": 5}})
    assert project_with(home, {}, {}, goals_from=released).settings.rules.min_size == 5


def test_a_new_home_chooses_compact_for_outlines(home, dataset):
    coach("init")
    assert Project(Home(), "parts", {}, dataset).recipe.name == "compact"


def test_more_faulty_parts_never_cost_the_check_for_unknown_defects(home):
    stored = unpack(LINE, home)
    (home / "datasets/plates/coach.yaml").unlink()
    write_folders(home / "datasets/plates", {"train/spot": 25})
    assert Project(stored, "plates", {}).recipe.name == "anomaly"
    assert Project(stored, "plates", {"model": "classifier"}).recipe.name == "classifier"
    stored.registry("plates").current.unlink()
    assert Project(stored, "plates", {}).recipe.name == "classifier"
