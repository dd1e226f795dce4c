"""A promotion and `coach clean` are killed at each step."""

import errno
import json
import shutil
from itertools import count
from pathlib import Path

import pytest

from coach_pipeline.home.cleaning import clean
from coach_runtime.storage import partial_path
from tests.stored import RELEASE, unpack
from tests.support.helpers import read_json
from tests.support.kills import is_killed_at


@pytest.fixture
def stored(home):
    return unpack(RELEASE, home)


def tidy(home, dry_run=False):
    return clean(home, 1, with_cache=True, dry_run=dry_run)


def hidden(folder):
    return [path for path in folder.rglob(".*") if path.name != ".lock"]


def in_the_file(registry):
    return [one["version"] for one in read_json(registry.folder / "history.json")["switches"]]


@pytest.mark.parametrize("next_command", ["clean", "promote"])
def test_history_holds_just_the_switches_that_took_place(stored, next_command):
    registry = stored.registry("puzzles")
    truth, outcomes = [1, 2], set()
    for step in count():
        wanted = 3 - truth[-1]
        was_killed = is_killed_at(step, lambda n=wanted: registry.make_current(n, "rollback"))
        has_moved = registry.current_number() == wanted
        truth += [wanted] if has_moved else []
        assert [one.version for one in registry.switches().switches] == truth
        assert in_the_file(registry) in (truth, truth[:-1])
        if next_command == "clean":
            tidy(stored)
        else:
            truth.append(3 - truth[-1])
            registry.make_current(truth[-1])
        assert (in_the_file(registry), hidden(registry.folder)) == (truth, [])
        if not was_killed:
            break
        outcomes.add(has_moved)
    assert outcomes == {False, True}


def test_a_switch_that_the_release_logged_and_never_made_is_dropped(stored):
    registry = stored.registry("puzzles")
    history = read_json(registry.folder / "history.json")
    history["switches"].append({"action": "rollback", "version": 1, "previous": 2})
    (registry.folder / "history.json").write_text(json.dumps(history))
    partial_path(registry.current).symlink_to("versions/1")
    assert not registry.switches().was_rolled_back(2)
    tidy(stored)
    assert (in_the_file(registry), hidden(registry.folder)) == ([1, 2], [])


def test_clean_frees_a_half_copied_version_unless_its_promotion_is_alive(stored):
    registry = stored.registry("puzzles")
    copy = shutil.copytree(registry.path(2), partial_path(registry.path(3)))
    with registry.locked():
        assert copy not in tidy(stored)
    assert (copy in tidy(stored, dry_run=True), copy.exists()) == (True, True)
    assert (copy in tidy(stored), copy.exists()) == (True, False)


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_the_next_clean_frees_what_a_killed_one_left(stored, is_disk_full):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def work():
        if is_disk_full:
            Path.rename = no_space
        tidy(stored)

    tidy(stored)
    before = set(stored.folder.rglob("*"))
    job = stored.all_runs("parts")[0].folder / "job.json"
    for step in count():
        for folder in (stored.runs("parts") / "0-old", stored.cache / "features"):
            folder.mkdir(parents=True)
            for name in ("a.pt", "job.json", "z.pt"):
                shutil.copy(job, folder / name)
        was_killed = is_killed_at(step, work)
        tidy(stored)
        left = set(stored.folder.rglob("*")) - before
        assert not list(filter(Path.is_file, left)), step
        shutil.rmtree(stored.runs("parts") / "0-old", ignore_errors=True)  # It may be left empty.
        if not was_killed:
            break
    assert step >= 8


def test_clean_frees_a_run_that_the_release_hid_before_it_was_killed(stored):
    run = stored.all_runs("parts")[0].folder
    left = shutil.copytree(run, partial_path(run.with_name("0-old")))
    left.touch()
    assert tidy(stored)[left] > 0
    assert not left.exists()
