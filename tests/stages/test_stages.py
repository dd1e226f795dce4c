"""The stages, one by one and from Python."""

import json
import shutil
import subprocess
import traceback
from collections import Counter
from pathlib import Path

import dagster as dg
import pytest

from coach_pipeline import (
    ImageDataset,
    OwlVit,
    OwlVitParams,
    RunContext,
    SettingsError,
    Trainer,
    load_model,
)
from coach_pipeline.datasets.reading import Reader
from coach_pipeline.definitions import defs
from coach_pipeline.tasks.detection.task import DetectionTask
from coach_pipeline.training.runners import LocalRunner
from tests.support.helpers import BIN, ROOT, TINY_TRM, coach, hashes_below, read_json


@pytest.fixture
def copied(owlvit_run, home):
    """The run's folder, in a copy of its home."""
    shutil.copytree(owlvit_run.home, home, symlinks=True)
    params = read_json(owlvit_run.folder / "job.json")["params"]
    settings = {"model": "owlvit", "runner": "local", "params": params}
    (home / "coach.yaml").write_text(json.dumps(settings))
    return home / owlvit_run.folder.relative_to(owlvit_run.home)


def test_no_stage_rewrites_an_earlier_ones_files_or_repeats_its_work(
    copied, home, monkeypatch, opened_graphs
):
    for path in (home / "models", home / "cache/predictions"):
        shutil.rmtree(path)
    (copied / "model.json").unlink()
    work, written = Counter(), {}
    read, predict, log = Reader._read, DetectionTask.predict, dg.DagsterInstance.handle_new_event

    def count_predictions(self, model, split):
        work[model.folder.path == copied, model.precision] += 1
        return predict(self, model, split)

    def check_files(self, event, **options):
        if event.dagster_event and event.dagster_event.is_step_materialization:
            # The log grows, and report.html is a link to evaluation's page until the gate has run.
            now = {
                n: h
                for n, h in hashes_below(copied).items()
                if n not in ("events.jsonl", "report.html")
            }
            if event.step_key == "training_run":
                now = {
                    n: h
                    for n, h in now.items()
                    if n.endswith(".pt") or n.startswith(("job", "data"))
                }
            work["rewritten"] += bool(written.items() - now.items())
            written.update(now if event.step_key != "dataset" else {})
        log(self, event, **options)

    monkeypatch.setattr(Reader, "_read", lambda self: work.update(["read"]) or read(self))
    monkeypatch.setattr(DetectionTask, "predict", count_predictions)
    monkeypatch.setattr(dg.DagsterInstance, "handle_new_event", check_files)
    instance = dg.DagsterInstance.ephemeral()
    dg.materialize(
        defs.assets, partition_key="scratches", resources=defs.resources, instance=instance
    )
    assert {"job.json", "model.json", "predictions.json", "evaluation.html", "gate.json"} <= set(
        written
    )
    chosen = read_json(copied / "speed.json")["values"]["precision"]
    assert +work == {"read": 1, (True, "fp32"): 1, (True, "int8"): 1, (False, chosen): 1}
    assert len(opened_graphs) == len(set(opened_graphs)) == 3
    assert read_json(copied / "job.json")["steps"] == ["train"]


def test_python_alone_sets_a_goal_gets_the_report_and_promotes(copied, scratches, tmp_path):
    params = OwlVitParams(**read_json(copied / "job.json")["params"])
    context, registry = RunContext(copied, runner="local"), tmp_path / "models/parts"
    before = read_json(copied / "model.json")["thresholds"]
    trainer = Trainer(goal="precision >= 0.01")
    list(trainer.train(OwlVit, ImageDataset.validate(scratches), context, params))
    assert load_model(copied).manifest["thresholds"] != before
    evaluation = trainer.evaluate(context)
    assert (evaluation.reasons, evaluation.metrics["ap"] > 0.05) == ([], True)
    assert "Chosen to meet precision" in evaluation.report.read_text()

    refused = Trainer(min_score=1).promote(context, registry)
    assert (refused.promoted, "under min_score" in refused.reasons[0]) == (False, True)
    assert (promotion := trainer.promote(context, registry)).version == 1
    assert "went live as version 1" in promotion.report.read_text()
    assert load_model(registry / "current").manifest == load_model(copied).manifest
    with pytest.raises(SettingsError, match="Did you mean 'goal'"):
        Trainer(gaol="f1")


def test_a_folder_of_the_users_own_files_is_not_taken_for_a_run(scratches, small_owlvit, tmp_path):
    (own := tmp_path / "dataset.json").write_text("mine")
    context, params = RunContext(tmp_path, runner="local"), OwlVitParams(checkpoint=small_owlvit)
    with pytest.raises(SettingsError, match=r"already holds dataset\.json"):
        list(Trainer().train(OwlVit, ImageDataset.validate(scratches), context, params))
    assert own.read_text() == "mine"


def test_the_architecture_page_lists_the_path_from_the_command_to_the_trainer(sudoku, monkeypatch):
    stack = []

    def look(*_):
        stack.extend(Path(frame.filename) for frame in traceback.extract_stack())
        raise SettingsError("That is far enough.")

    monkeypatch.setattr(LocalRunner, "command", look)
    coach("train", sudoku, "--set=runner=local")
    ours = [
        str(p.relative_to(ROOT / "coach_pipeline")) for p in stack if "coach_pipeline" in p.parts
    ]
    path = [*dict.fromkeys(ours[ours.index("cli/train.py") :]), "execution/runners.py"]
    page = (ROOT / "docs/architecture.md").read_text()
    assert len(path) <= 8
    assert all(f"{number}. `{name}`" in page for number, name in enumerate(path, start=1))


def test_two_first_commands_in_a_new_home_both_succeed(sudoku):
    settings = TINY_TRM | {"runner": "local", "num_epochs": 1, "promote": False, "compare": False}
    command = [
        BIN / "coach",
        "train",
        sudoku,
        "--json",
        *(f"--set={k}={v}" for k, v in settings.items()),
    ]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(process.communicate()[0]) for process in both)
    assert first["run_dir"] == second["run_dir"]
    assert (first["promoted"], "promote is off" in first["reasons"][0]) == (False, True)
