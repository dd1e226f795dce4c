"""The `dagster.yaml` that a released coach stored is upgraded before Dagster reads it."""

import errno
import pkgutil
import shutil
from pathlib import Path

import pytest
import yaml

from coach_pipeline import SetupError
from coach_pipeline.defs.fleet.services import POSTGRES
from coach_pipeline.defs.instance import dagster_home
from coach_pipeline.home.layout import Home
from tests.stored import FORMATS
from tests.support.helpers import ROOT

RELEASED = [FORMATS / f"fleet-{commit}.yaml" for commit in ("37e6f2b", "a04d4c9")]


@pytest.mark.fleet
@pytest.mark.parametrize("released", RELEASED, ids=lambda path: path.stem)
def test_a_released_fleets_storage_is_found(released, monkeypatch):
    monkeypatch.setenv(POSTGRES, "postgresql:///unused")
    Home().fleet.mkdir(parents=True)
    stored = shutil.copy(released, Home().fleet / "dagster.yaml")
    assert dagster_home(Home()) == Home().fleet
    named = yaml.safe_load(stored.read_text())["storage"]["custom"]
    assert pkgutil.resolve_name(f"{named['module']}:{named['class']}").__name__ == "PooledStorage"


@pytest.mark.parametrize("released", RELEASED, ids=lambda path: path.stem)
def test_a_users_own_file_keeps_its_edits_its_mode_and_its_link(released, tmp_path, monkeypatch):
    old = yaml.safe_load(released.read_text())["storage"]["custom"]["module"].encode()
    edited = b"# Caf\xe9\r\n" + released.read_bytes().replace(b"runs: 8", b"runs: 20")
    kept = tmp_path / "kept.yaml"
    kept.write_bytes(edited)
    kept.chmod(0o640)
    (tmp_path / "dagster.yaml").symlink_to(kept)
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    dagster_home(Home())
    assert kept.read_bytes() == edited.replace(old, b"coach_pipeline.defs.fleet.storage")
    assert kept.stat().st_mode & 0o777 == 0o640
    assert (tmp_path / "dagster.yaml").is_symlink()


def test_a_file_that_cannot_be_replaced_is_named_with_the_edit_to_make(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    stored = shutil.copy(RELEASED[1], tmp_path / "dagster.yaml")
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(SetupError, match=f"{stored}: Read-only.*to coach_pipeline.defs.fleet"):
        dagster_home(Home())
    assert stored.read_bytes() == RELEASED[1].read_bytes()


def test_an_older_homes_limits_hold_only_trainings_back():
    path = dagster_home(Home()) / "dagster.yaml"
    path.write_text(
        path.read_text().replace("coach/training, limit: 3", "dagster/partition, limit: 5")
    )
    dagster_home(Home())
    limits = yaml.safe_load(path.read_text())["concurrency"]["runs"]["tag_concurrency_limits"]
    assert limits[0] == {"key": "coach/training", "limit": 5}


def test_the_first_settings_are_replaced_unless_they_were_edited():
    first = "telemetry:\n  enabled: false\nnux:\n  enabled: false\n"
    path = dagster_home(Home()) / "dagster.yaml"
    for stored, expected in ((first, (ROOT / "dagster.yaml").read_text()), (first + "#",) * 2):
        path.write_text(stored)
        dagster_home(Home())
        assert path.read_text() == expected
