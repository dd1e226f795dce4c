"""Dagster's own storage, in the home or the fleet's database, so every run shows in the UI."""

import os
import re
import shutil
from pathlib import Path

import dagster as dg

from coach_pipeline.defs.fleet.services import is_fleet, reach_services
from coach_pipeline.defs.partitions import PLAIN
from coach_pipeline.defs.runs import TRAINING_TAG
from coach_pipeline.home.layout import Home
from coach_runtime.errors import SetupError
from coach_runtime.storage import atomically, write_text

_SETTINGS = Path(__file__).with_name("dagster.yaml")
_STORAGE = "coach_pipeline.defs.fleet.storage"
# What earlier releases wrote: a whole file, how long ticks are kept, and a fleet's storage.
_OLD_SETTINGS = b"telemetry:\n  enabled: false\nnux:\n  enabled: false\n"
_OLD_RETENTION = b"purge_after_days: {skipped: 2}"
_OLD_LIMIT = b"{key: dagster/partition, limit: "  # It held a drift alarm's run back too.
_OLD_STORAGE = re.compile(rb"\bcoach_pipeline\.(deployment\.)?fleet\.storage\b")


def open_instance(home: Home) -> dg.DagsterInstance:
    """Open Dagster's instance, with a partition for every dataset that is there now."""
    services = reach_services(home)
    with home.setting_up():  # Dagster makes its tables with no lock of its own.
        instance = dg.DagsterInstance.from_config(str(dagster_home(home)))
        instance.add_dynamic_partitions(PLAIN.partitions_name, home.dataset_names())
    if services:
        from coach_pipeline.defs.fleet.storage import require_postgres

        require_postgres(instance, home)
    return instance


def dagster_home(home: Home) -> Path:
    """Return the instance's folder, after writing or upgrading its dagster.yaml."""
    chosen = os.environ.get("DAGSTER_HOME")
    own = home.fleet if is_fleet() else home.dagster
    folder = Path(chosen).expanduser().absolute() if chosen else own
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / _SETTINGS.name
    stored = path.read_bytes() if path.exists() else None
    is_ours = folder == own or not any(folder.iterdir())
    if is_ours and stored in (None, _OLD_SETTINGS):
        write_text(path, _fleet_settings() if is_fleet() else _SETTINGS.read_text())
    elif stored:
        _upgrade(path.resolve(), stored, is_ours)
    return folder


def _upgrade(path: Path, stored: bytes, is_ours: bool) -> None:
    """Replace what earlier releases wrote, and keep the rest of the file as its owner left it."""
    upgraded = _OLD_STORAGE.sub(_STORAGE.encode(), stored)
    if is_ours:
        upgraded = upgraded.replace(_OLD_RETENTION, _SETTINGS.read_bytes().splitlines()[-1].strip())
        upgraded = upgraded.replace(_OLD_LIMIT, f"{{key: {TRAINING_TAG}, limit: ".encode())
    if upgraded == stored:
        return
    try:
        with atomically(path) as partial:
            partial.touch(0o600)  # It may hold a password.
            partial.write_bytes(upgraded)
            shutil.copymode(path, partial)
    except OSError as error:
        if _OLD_STORAGE.search(stored):  # With only the old retention, Dagster still starts.
            fix = f"Set its storage's `module` to {_STORAGE}."
            raise SetupError(f"Cannot upgrade {path}: {error.strerror}. {fix}") from error


def _fleet_settings() -> str:
    """Return one machine's settings, with a fleet's storage and number of runs at once."""
    common = _SETTINGS.read_text()
    start = common.index("# Runs take turns")
    end = common.index("retention:")
    return common[:start] + _SETTINGS.with_name("fleet.yaml").read_text() + "\n" + common[end:]
