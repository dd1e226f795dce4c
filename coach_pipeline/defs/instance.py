"""Dagster's own storage, kept in the home so that every run shows in the UI."""

import os
from pathlib import Path

import dagster as dg

from coach_pipeline.contract.files import write_text
from coach_pipeline.defs.partitions import PARTITIONS_NAME
from coach_pipeline.home.layout import Home

_SETTINGS = Path(__file__).with_name("dagster.yaml")
# What earlier releases wrote. A file that anyone has edited is left alone.
_OUTDATED = (b"telemetry:\n  enabled: false\nnux:\n  enabled: false\n",)


def dagster_home(home: Home) -> Path:
    chosen = os.environ.get("DAGSTER_HOME")
    folder = Path(chosen).expanduser().absolute() if chosen else home.folder / "dagster"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / _SETTINGS.name
    is_ours = folder == home.folder / "dagster" or not any(folder.iterdir())
    if is_ours and (not path.exists() or path.read_bytes() in _OUTDATED):
        write_text(path, _SETTINGS.read_text())
    return folder


def open_instance(home: Home) -> dg.DagsterInstance:
    """With a partition for every dataset that is there now."""
    instance = dg.DagsterInstance.from_config(str(dagster_home(home)))
    instance.add_dynamic_partitions(PARTITIONS_NAME, home.dataset_names())
    return instance
