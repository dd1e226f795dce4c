"""The stages, one by one and from Python."""

import json
import re
import shutil
import subprocess
import traceback
from collections import Counter
from pathlib import Path

import dagster as dg
import pytest

from coach_pipeline import (
    Compact,
    CompactParams,
    ImageDataset,
    RunContext,
    SettingsError,
    Trainer,
    load_model,
)
from coach_pipeline.datasets.reading import Reader
from coach_pipeline.definitions import defs
from coach_pipeline.tasks.detection.task import DetectionTask
from tests.support.helpers import BIN, ROOT, TINY_TRM, coach, hashes_below, read_json


def test_no_stage_rewrites_an_earlier_ones_files_or_repeats_its_work(
    detector_run, home, monkeypatch, opened_graphs
):
    copied = detector_run.copy_to(home).folder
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
    graphs = [(True, "fp32"), (True, "int8")]
    if detector_run.result["model"] == "owlvit":
        graphs.append((False, chosen))  # The untuned model.
    assert +work == Counter(["read", *graphs])
    assert len(opened_graphs) == len(set(opened_graphs)) == len(graphs)
    assert read_json(copied / "job.json")["steps"] == ["train"]


def test_python_alone_sets_a_goal_gets_the_report_and_promotes(compact_run, home, tmp_path):
    copied = compact_run.copy_to(home).folder
    params = CompactParams(**compact_run.params)
    context = RunContext(copied, runner="local", processes=1)
    registry = tmp_path / "models/parts"
    before = read_json(copied / "model.json")["thresholds"]
    trainer = Trainer(goal="precision >= 0.01")
    list(trainer.train(Compact, ImageDataset.validate(compact_run.dataset), context, params))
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


def test_a_folder_of_the_users_own_files_is_not_taken_for_a_run(
    scratches, small_mobilenet, tmp_path
):
    (own := tmp_path / "dataset.json").write_text("mine")
    context, params = (
        RunContext(tmp_path, runner="local"),
        CompactParams(checkpoint=small_mobilenet),
    )
    with pytest.raises(SettingsError, match=r"already holds dataset\.json"):
        list(Trainer().train(Compact, ImageDataset.validate(scratches), context, params))
    assert own.read_text() == "mine"


def test_the_architecture_page_lists_the_path_from_the_command_to_the_trainer(sudoku, monkeypatch):
    stack = []

    def look(*_):
        stack.extend(Path(frame.filename) for frame in traceback.extract_stack())
        raise SettingsError("That is far enough.")

    monkeypatch.setattr("coach_pipeline.training.runners.command_line", look)
    coach("train", sudoku, "--set=runner=local")
    package = ROOT / "coach_pipeline"
    ours = [str(p.relative_to(package)) for p in stack if p.is_relative_to(package)]
    path = list(dict.fromkeys([*ours[ours.index("cli/train.py") :], "training/runners.py"]))
    page = (ROOT / "docs/architecture.md").read_text()
    assert len(path) <= 8
    assert re.findall(r"^\d\. `(\S+\.py)`", page, re.MULTILINE) == path


@pytest.mark.podman
def test_two_first_commands_in_a_new_home_both_succeed(sudoku):
    settings = TINY_TRM | {"num_epochs": 1, "promote": False, "compare": False}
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


def test_a_recipe_without_base_weights_refuses_them_as_its_checkpoint(sudoku, small_mobilenet):
    done = coach("train", sudoku, "--set=runner=local", f"--set=checkpoint={small_mobilenet}")
    assert (done.exit_code, "must be an earlier run's folder" in done.stderr) == (1, True)
