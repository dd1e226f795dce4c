"""Shares, read-only folders and locks."""

import os
import shutil
import sqlite3
from contextlib import closing, contextmanager

import pytest

from benchmarks.line import Server
from coach_runtime import mounts
from coach_runtime.errors import DamagedFile, InputError
from coach_runtime.station.log.database import LogDatabase, Retention
from coach_runtime.station.log.history import count_parts
from tests.station.support import health, metric, soon
from tests.support.helpers import run

RETENTION = Retention(10**9, 10**9, 20)


@contextmanager
def mounted(folder, *options):
    folder.mkdir(exist_ok=True)
    assert run("mount", *options or ("-t", "tmpfs", "tmpfs"), folder).returncode == 0
    try:
        yield folder
    finally:
        run("umount", "--lazy", folder)


@pytest.mark.mounts
def test_an_unmounted_share_and_a_silent_line_are_reported(plates, tmp_path):
    share = tmp_path / "share"
    with (
        mounted(share),
        Server(tmp_path / "log", plates.model, "--watch", share, "--max-silence=2") as server,
    ):
        assert health(server)["last_part"] is None
        soon(lambda: "No part has come" in "".join(health(server)["problems"]))
        assert metric(server, "coach_silent_seconds") > 2
        (share / "a.png").write_bytes(plates.good())
        soon(lambda: health(server)["last_part"])
        run("umount", "--lazy", share)
        soon(lambda: not health(server)["can_judge"])
        assert f"{share} is no longer mounted" in "".join(health(server)["problems"])
        with mounted(share):
            soon(lambda: health(server)["can_judge"])
            (share / "b.png").write_bytes(plates.good())
            soon(lambda: server.logged("part_id") == [("a",), ("b",)])


@pytest.mark.mounts
def test_a_log_in_a_read_only_folder_is_read(plates, tmp_path):
    with Server(tmp_path / "log", plates.model) as server:
        server.ask("/inspect", plates.good())
    with mounted(tmp_path / "disk") as disk:
        shutil.copy(tmp_path / "log/log.sqlite", disk)
        assert run("mount", "-o", "remount,ro", disk).returncode == 0
        assert count_parts(disk) == 1


def test_a_lock_is_told_from_damage(tmp_path):
    LogDatabase(tmp_path, RETENTION).close()
    with closing(sqlite3.connect(tmp_path / "log.sqlite")) as other:
        other.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;")
        with pytest.raises(InputError, match="Another program has locked it"):
            count_parts(tmp_path)
    (tmp_path / "log.sqlite").write_text("no database" * 100)
    with pytest.raises(DamagedFile):
        count_parts(tmp_path)


@pytest.mark.parametrize(("kind", "is_wal"), [("nfs4", False), ("cifs", False), ("ext4", True)])
def test_a_log_on_a_share_does_without_wal(tmp_path, monkeypatch, kind, is_wal):
    LogDatabase(tmp_path, RETENTION).close()
    device = tmp_path.stat().st_dev
    own = (
        f"61 25 {os.major(device)}:{os.minor(device)} / /srv/my\\040home rw shared:3 - {kind} s rw"
    )
    (table := tmp_path / "mountinfo").write_text(f"25 1 999:1 / /mnt rw - nfs4 other rw\n{own}\n")
    monkeypatch.setattr(mounts, "MOUNT_TABLE", table)
    with closing(LogDatabase(tmp_path, RETENTION)) as log:
        assert (log.is_in_place, count_parts(tmp_path)) == (True, 0)
        assert (tmp_path / "log.sqlite").read_bytes()[18] == 1 + is_wal  # SQLite's header says so.
