"""Going on with a run, from the command line and from Dagster."""

import json
import shutil
import subprocess

import dagster as dg
import pytest

from coach_pipeline import Control, TrainingError
from coach_pipeline.definitions import defs
from coach_pipeline.defs.runs import RUN_TAG
from coach_pipeline.training.run_folder import Run
from tests.support.helpers import BIN, TINY_TRM, coach, read_json, wait_until

SETTINGS = {"runner": "local", "retrain": True, "promote": False}
PARAMS = {**TINY_TRM, "num_epochs": 40}


@pytest.fixture(scope="module")
def killed_home(tmp_path_factory, sudoku):
    home = tmp_path_factory.mktemp("killed")
    shutil.copytree(sudoku, home / "datasets" / "sudoku")
    command = [BIN / "coach", "train", home / "datasets" / "sudoku"]
    command += [f"--set={name}={value}" for name, value in (SETTINGS | PARAMS).items()]
    with subprocess.Popen(["env", f"COACH_HOME={home}", "DAGSTER_HOME=", *command]) as host:
        (saved,) = wait_until(lambda: list(home.glob("runs/*/*/checkpoint.pt")))
        assert Control(saved.parent).pause()
        host.kill()
    wait_until(lambda: subprocess.run(["pgrep", "-f", f"run={saved.parent}"]).returncode)
    return home


@pytest.fixture
def killed(killed_home, home):
    shutil.copytree(killed_home, home)
    (folder,) = home.glob("runs/sudoku/*/")
    return Run(folder)


def resume(home, *arguments):
    return coach(
        "train",
        home / "datasets/sudoku",
        "--resume",
        "--set=runner=local",
        "--set=promote=false",
        *arguments,
    )


def test_resume_goes_on_with_the_runs_own_parameters_and_then_says_finished(killed, home):
    with pytest.raises(TrainingError, match="Nothing is training"):
        Control(killed.folder).stop()
    job = read_json(killed.folder / "job.json")
    (killed.folder / "job.json").write_text(json.dumps(job | {"trainer_key": "an older one"}))
    done = resume(home, "--json")
    assert json.loads(done.stdout)["run_dir"] == str(killed.folder)
    assert "Going on from step" in done.stderr
    assert "began with another image" in done.stderr
    assert killed.record().results["epochs"] == 40
    again = resume(home)
    assert again.exit_code == 0
    assert "is finished" in again.stderr


def test_other_work_is_refused_by_name_and_nothing_is_lost(killed, home):
    before = {path: path.read_bytes() for path in killed.folder.iterdir()}
    assert "width was 16 and is now 32" in resume(home, "--set=width=32").stderr
    assert "a run of trm, not owlvit" in resume(home, "--model=owlvit").stderr
    with (home / "datasets/sudoku/train.jsonl").open("a") as lines:
        lines.write('{"input_ids": [1], "target_ids": [1]}\n')
    refused = resume(home)
    assert refused.exit_code == 1
    assert "the dataset has changed" in refused.stderr
    assert {path: path.read_bytes() for path in killed.folder.iterdir()} == before


def test_with_no_run_there_is_nothing_to_resume(sudoku):
    assert "no run to resume" in coach("train", sudoku, "--resume").stderr


def test_a_retry_in_dagster_goes_on_even_with_retrain(killed, killed_home):
    with dg.DagsterInstance.from_config(str(killed_home / "dagster")) as instance:
        (first_try,) = instance.get_runs()
    dg.materialize(
        defs.assets,
        selection="training_run",
        partition_key="sudoku",
        instance=dg.DagsterInstance.ephemeral(),
        resources=defs.resources,
        run_config=first_try.run_config,
        tags={RUN_TAG: first_try.tags[RUN_TAG]},  # As a re-execution inherits it.
    )
    assert killed.is_trained
    assert sum(event.type == "step" and event.step == 10 for event in killed.events()) == 1
