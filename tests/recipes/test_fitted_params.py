"""`anomaly` and `classifier` take none of the loop's parameters."""

import shutil

import pytest

from coach_pipeline import Control, PatchParams, SettingsError, TrainingError, load_model
from coach_pipeline.contract.events import Notice
from coach_pipeline.defs.form import settings_form
from coach_pipeline.stages import training
from coach_pipeline.stages.export import export
from coach_pipeline.stages.project import Project
from tests.stored import LINE, unpack
from tests.support.helpers import coach, read_json

STORED = {"checkpoint", "seed", "image_size", "precisions"}
OWN = STORED | {"preset", "crop"}
MODELS = {"plates": "anomaly", "sorted": "classifier"}


@pytest.fixture
def line(home):
    return unpack(LINE, home)


def test_only_parameters_that_are_used_are_offered():
    assert (set(PatchParams.model_fields), PatchParams.live) == (OWN, {})
    with pytest.raises(SettingsError, match="Unknown parameter 'num_epochs'"):
        PatchParams(num_epochs=3)
    fields = settings_form()["params"].config_type.fields
    for name in ("num_epochs", "optimizer"):
        assert "Only for compact, owlvit, sam3, trm" in fields[name].description


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_job_opens_and_resumes_without_them(line, name):
    (run,) = line.all_runs(name)
    stored = read_json(run.folder / "job.json")["params"]
    assert len(stored.keys() - OWN) == 19
    assert (set(run.job().params), run.job().live) == (STORED, {})
    assert set(run.record().job.params) == STORED
    assert PatchParams.of_job(run.job().params).image_size == 56
    shutil.rmtree(line.folder / "labels")  # They were added after the run.
    overrides = {"resume": True, "runner": "local"}
    overrides["params"] = {"checkpoint": str(line.folder / "base")}
    assert Project(line, name, overrides).train() == run


@pytest.mark.parametrize(("name", "parts"), [("plates", "test/*/*"), ("sorted", "valid/*/*")])
def test_a_stored_run_that_lost_its_graph_is_exported_to_the_same_scores(line, name, parts):
    (run,) = line.all_runs(name)
    images = sorted((line.datasets / name).glob(parts))
    then = load_model(run.folder, precision="fp32")
    scores = [then.predict(image).score for image in images]
    (run.folder / "model.json").unlink()
    overrides = {"resume": True, "runner": "local"}
    overrides["params"] = {"checkpoint": str(line.folder / "base")}
    shutil.rmtree(line.folder / "labels")
    project = Project(line, name, overrides)
    export(project.activate(project.train()))
    now = load_model(run.folder, precision="fp32")
    assert [now.predict(image).score for image in images] == pytest.approx(scores, abs=1e-3)


def test_a_files_shared_parameter_for_other_recipes_is_passed_over(line, monkeypatch):
    (line.folder / "coach.yaml").write_text("runner: local\nparams: {num_epochs: 10, seed: 4}")
    plans, events = [], []
    monkeypatch.setattr(training, "train", lambda active, plan: plans.append(plan))
    project = Project(line, "plates", {})
    project.emit = events.append
    project.train()
    assert (set(plans[0].job.params), plans[0].job.params["seed"]) == (OWN, 4)
    assert [e.message for e in events if isinstance(e, Notice) and "num_epochs" in e.message] == [
        f"{line.folder}/coach.yaml: anomaly has no parameter num_epochs (it is for compact, "
        "owlvit, sam3, trm), so it is passed over."
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model_params: {anomaly: {num_epochs: 10}}", "anomaly has no parameter num_epochs"),
        ("params: {num_epocs: 10}", "Unknown parameter 'num_epocs'"),
    ],
)
def test_a_mistake_in_a_file_is_still_refused(line, text, message):
    (line.folder / "coach.yaml").write_text(text)
    with pytest.raises(SettingsError, match=f"coach.yaml: {message}"):
        Project(line, "plates", {}).params()


def test_one_that_is_given_for_this_run_is_refused(line):
    refusal = "classifier has no parameter num_epochs (it is for compact, owlvit, sam3, trm). Leave"
    for command in ("train", "check"):
        refused = coach(command, line.datasets / "sorted", "--set=num_epochs=3")
        assert (refused.exit_code, f"--set: {refusal}" in refused.stderr) == (1, True)
    with pytest.raises(SettingsError, match="Run config: classifier has no parameter num_epochs"):
        Project(line, "sorted", {"params": {"num_epochs": 3}}).params()


def test_a_fit_is_neither_swept_nor_steered(line):
    assert "anomaly has no loop to tune" in coach("sweep", line.datasets / "plates").stderr
    (run,) = line.all_runs("plates")
    (run.folder / "training.json").unlink()
    with run.locked(), pytest.raises(TrainingError, match="anomaly is fitted in one go"):
        Control(run.folder, wait=0).pause()
