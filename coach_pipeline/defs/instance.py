"""Dagster's own storage, in the home or the fleet's database, so every run shows in the UI."""

import os
from pathlib import Path

import dagster as dg

from coach_pipeline.defs.fleet.services import is_fleet, reach_services
from coach_pipeline.defs.names import PLAIN
from coach_pipeline.home.layout import Home
from coach_runtime.storage import write_text

_SETTINGS = Path(__file__).with_name("dagster.yaml")
# What earlier releases wrote. A file that anyone has edited is left alone.
_OUTDATED = (b"telemetry:\n  enabled: false\nnux:\n  enabled: false\n",)


def dagster_home(home: Home) -> Path:
    chosen = os.environ.get("DAGSTER_HOME")
    own = home.fleet if is_fleet() else home.dagster
    folder = Path(chosen).expanduser().absolute() if chosen else own
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / _SETTINGS.name
    is_ours = folder == own or not any(folder.iterdir())
    if is_ours and (not path.exists() or path.read_bytes() in _OUTDATED):
        write_text(path, _fleet_settings() if is_fleet() else _SETTINGS.read_text())
    return folder


def _fleet_settings() -> str:
    """One machine's, but for the storage and the number of runs at once."""
    common = _SETTINGS.read_text()
    start, end = common.index("# Runs take turns"), common.index("retention:")
    return common[:start] + _SETTINGS.with_name("fleet.yaml").read_text() + "\n" + common[end:]


def open_instance(home: Home) -> dg.DagsterInstance:
    """With a partition for every dataset that is there now."""
    services = reach_services(home)
    with home.setting_up():  # Dagster makes its tables with no lock of its own.
        instance = dg.DagsterInstance.from_config(str(dagster_home(home)))
        instance.add_dynamic_partitions(PLAIN.partitions_name, home.dataset_names())
    if services:
        from coach_pipeline.defs.fleet.storage import require_postgres

        require_postgres(instance, home)
    return instance
