"""Dagster's own storage, kept in the home so that every run shows in the UI."""

import os
from pathlib import Path

import dagster as dg

from coach_pipeline.contract.files import write_text
from coach_pipeline.defs.partitions import PARTITIONS_NAME
from coach_pipeline.home.layout import Home

# nux is a sign-up form that would cover the UI at first sight.
_SETTINGS = "telemetry:\n  enabled: false\nnux:\n  enabled: false\n"


def dagster_home(home: Home) -> Path:
    if chosen := os.environ.get("DAGSTER_HOME"):
        folder = Path(chosen).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    folder = home.folder / "dagster"
    folder.mkdir(exist_ok=True)
    if not (folder / "dagster.yaml").exists():
        write_text(folder / "dagster.yaml", _SETTINGS)
    return folder


def open_instance(home: Home) -> dg.DagsterInstance:
    """With a partition for every dataset that is there now."""
    instance = dg.DagsterInstance.from_config(str(dagster_home(home)))
    instance.add_dynamic_partitions(PARTITIONS_NAME, home.dataset_names())
    return instance
