"""Damaged and altered versions, and a full disk, in a home that the last release made."""

import json
import shutil

import pytest

from coach_pipeline import ModelError, load_model
from tests.stored import RELEASE, unpack
from tests.support.helpers import BIN, coach, read_json, run


@pytest.fixture
def stored(home):
    return unpack(RELEASE, home)


def overwrite(path, text):
    path.unlink()
    path.write_text(text)


def test_a_changed_threshold_is_neither_loaded_nor_exported_nor_promoted(stored, tmp_path):
    path = stored.registry("parts").path(1) / "model.json"
    overwrite(path, json.dumps(read_json(path) | {"thresholds": {"scratch": 0.99, "pit": 0.99}}))
    with pytest.raises(ModelError, match=f"{path} has changed"):
        load_model(path.parent)
    assert load_model(path.parent, allow_edited=True).classes == ["scratch", "pit"]
    for command in (["export", "parts", "--out", tmp_path / "out"], ["promote", "parts", "1"]):
        refused = coach("models", *command)
        assert (refused.exit_code, f"{path} has changed" in refused.stderr) == (1, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["versions/2/version.json", "history.json"])
def test_a_damaged_record_is_named_and_passed_over(stored, name):
    registry = stored.registry("puzzles")
    overwrite(path := registry.folder / name, path.read_text()[:40])
    listing = coach("models", "list", "--json")
    assert [one["version"] for one in json.loads(listing.stdout)["models"]] == [1, 1, 2]
    assert f"{path} is damaged" in listing.stderr
    assert coach("models", "rollback", "puzzles").exit_code == 0
    assert (registry.current_number(), registry.switches().was_rolled_back(2)) == (1, True)


def test_a_rollback_passes_over_a_damaged_version(stored):
    registry = stored.registry("puzzles")
    shutil.copytree(registry.path(2), registry.path(3))
    registry.make_current(3)
    (registry.path(2) / "model.onnx").unlink()
    done = coach("models", "rollback", "puzzles")
    assert (registry.current_number(), "Version 2 is passed over" in done.stderr) == (1, True)


def test_clean_spares_a_run_of_a_newer_format_and_one_named_inside_a_zip(stored, tmp_path):
    first = stored.all_runs("puzzles")[0].folder
    newer, named, old = (shutil.copytree(first, first.with_name(f"2020010{n}")) for n in (1, 2, 3))
    overwrite(newer / "job.json", '{"format_version": 2}')
    (inside := tmp_path / "zipped/new").mkdir(parents=True)
    (inside / "coach.yaml").write_text(f"params: {{checkpoint: {named}}}")
    shutil.make_archive(stored.datasets / "new", "zip", inside.parent)
    assert json.loads(coach("clean", "--json").stdout)["removed"] == [str(old), str(first)]
    assert not stored.unpacked.exists()


@pytest.mark.mounts
def test_on_a_full_disk_a_rollback_says_whether_it_switched_and_clean_frees_space(home):
    home.mkdir()
    assert run("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", home).returncode == 0
    try:
        registry = unpack(RELEASE, home / "home").registry("puzzles")

        def with_free(size, *command):
            (home / "filler").unlink(missing_ok=True)
            (home / "filler").write_bytes(bytes(shutil.disk_usage(home).free - size))
            return run(BIN / "coach", *command, COACH_HOME=home / "home")

        for size, status, current in ((0, 1, 2), (8192, 0, 1)):
            done = with_free(size, "models", "rollback", "puzzles")
            assert (done.returncode, registry.current_number()) == (status, current)
            assert "Traceback" not in done.stderr
        assert with_free(0, "clean", "--keep=0").returncode == 0
        assert shutil.disk_usage(home).free > 10**5
    finally:
        run("umount", home)
