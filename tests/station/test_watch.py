"""Real servers that watch a folder, which is written as cameras write."""

import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from datetime import datetime
from pathlib import Path

import pytest

from benchmarks.line import Server
from coach_pipeline.home.exported_folder import export_version
from coach_pipeline.home.registry import Registry
from tests.station.support import health, metric, paused, saved, soon
from tests.support.helpers import hashes_below

# An exported server as on a Windows PC, which lacks these modules. As on a share, no event comes.
WITHOUT_EVENTS = """
import asyncio, runpy, subprocess, sys
import click, fastapi, numpy, onnxruntime, PIL.Image, prometheus_client, uvicorn
for name in ("coach_pipeline", "asyncinotify", "fcntl", "termios", "pwd", "grp", "resource"):
    sys.modules[name] = None
sys.path.insert(0, folder := sys.argv.pop(1))
real, sys.platform = sys.platform, "win32"
import coach_runtime.station.file_events
sys.platform = real
runpy.run_path(f"{folder}/serve.py", run_name="__main__")
"""


class Camera:
    """A folder that a server watches."""

    def __init__(self, folder, plates, *arguments, **options):
        self.folder, self._plates = folder / "hot", plates
        self.folder.mkdir()
        self.server = Server(folder / "log", *arguments, "--watch", self.folder, **options)

    def rows(self, part_id, columns="verdict"):
        rows = self.server.logged(f"part_id, {columns}")
        return [row[1] if len(row) == 2 else row[1:] for row in rows if row[0] == part_id]

    def wait_for(self, part_id, count=1, columns="verdict"):
        soon(lambda: len(self.rows(part_id)) >= count)
        return self.rows(part_id, columns)

    def rename_in(self, name, content):
        (self.folder / ".partial").write_bytes(content)
        (self.folder / ".partial").replace(self.folder / name)

    def settle(self):
        """Wait until a file that only a scan can find, and all before it, have been judged."""
        frame = self._plates.good()
        name = sha256(frame)
        (self.folder.parent / name).write_bytes(frame)
        (self.folder / f"{name}.png").symlink_to(self.folder.parent / name)
        self.wait_for(name)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def half_write(path, frame):
    """Set the size first, and fill half. Return the open file, and the rest."""
    content, file = saved(frame, "BMP"), path.open("wb", buffering=0)
    file.truncate(len(content))
    file.write(content[: len(content) // 2])
    return file, content[len(content) // 2 :]


@pytest.fixture(scope="module")
def camera(tmp_path_factory, plates):
    """It also has files that never become whole, so that their ten seconds pass meanwhile."""
    camera = Camera(tmp_path_factory.mktemp("camera"), plates, plates.model, "--max-megabytes=1")
    with camera.server:
        (camera.folder / "junk.png").write_text("never an image")
        camera.rename_in("retimed.png", plates.good())
        camera.wait_for("retimed")
        subprocess.run(["touch", "-cmh", camera.folder / "retimed.png"], check=True)
        camera.stalled = half_write(camera.folder / "stalled.bmp", plates.faulty())
        yield camera
    assert "Traceback" not in camera.server.messages


@pytest.fixture(scope="module")
def share(tmp_path_factory, plates):
    folder = tmp_path_factory.mktemp("share")
    export_version(Registry(plates.model.parent), 1, folder / "model")
    share = Camera(folder, plates, command=[sys.executable, "-c", WITHOUT_EVENTS, folder / "model"])
    with share.server:
        yield share
    assert "Traceback" not in share.server.messages


def test_each_frame_under_one_name_gets_its_own_verdict(camera, plates):
    frames = [plates.faulty(), plates.faulty(), plates.good(), plates.faulty()]
    for number, frame in enumerate(frames):
        if number % 2:
            (camera.folder / "latest.png").write_bytes(frame)
        else:
            camera.rename_in("latest.png", frame)
        rows = camera.wait_for("latest", number + 1, "verdict, image_sha256")
    assert rows == list(zip(["nok", "nok", "ok", "nok"], map(sha256, frames), strict=True))


def test_frames_that_are_gone_before_they_are_read_are_counted(camera, plates, tmp_path):
    with paused(camera.server):
        for _ in range(3):
            camera.rename_in("renamed.png", plates.faulty())
            (camera.folder / "rewritten.png").write_bytes(plates.faulty())
        for name in ("deleted.png", "moved.png"):
            (camera.folder / name).write_bytes(plates.good())
        (camera.folder / "deleted.png").unlink()
        (camera.folder / "moved.png").rename(tmp_path / "moved.png")
    for name in ("renamed", "rewritten"):
        assert camera.wait_for(name, 3) == ["error", "error", "nok"]
    for name in ("deleted", "moved"):
        (reason,) = camera.wait_for(name, 1, "reason")
        assert "replaced or removed" in reason


def test_a_burst_under_one_name_is_counted_exactly(camera, plates):
    for frame in [plates.faulty() for _ in range(100)]:
        camera.rename_in("burst.png", frame)
    camera.wait_for("burst", 100)
    camera.settle()
    verdicts = Counter(camera.rows("burst"))
    assert (verdicts.total(), verdicts["ok"], verdicts["nok"] > 0) == (100, 0, True)


@pytest.mark.parametrize("place", ["camera", "share"])
def test_a_name_with_the_same_size_and_time_is_a_new_part(place, request, plates):
    camera = request.getfixturevalue(place)
    path, stage = camera.folder / "same.bmp", camera.folder / ".same"
    for number, frame in enumerate([plates.good(), plates.faulty()]):
        stage.write_bytes(saved(frame, "BMP"))
        os.utime(stage, (1, 1))
        stage.replace(path)
        verdicts = camera.wait_for("same", number + 1)
    assert verdicts == ["ok", "nok"]


def test_a_frozen_camera_is_an_error_under_any_name(camera, plates):
    frame = plates.good()
    for number in range(2):
        camera.rename_in("frozen.png", frame)
        verdicts = camera.wait_for("frozen", number + 1)
    camera.rename_in("frozen-2.png", frame)
    assert verdicts == ["ok", "error"]
    assert "frozen" in camera.wait_for("frozen-2", 1, "reason")[0]


def test_a_file_that_is_touched_or_put_away_is_no_new_part(camera, plates, tmp_path):
    (tmp_path / "source").write_bytes(plates.good())
    shutil.copy2(tmp_path / "source", camera.folder / "copied.png")
    camera.rename_in("temporary.png", plates.good())
    assert camera.wait_for("copied") == camera.wait_for("temporary") == ["ok"]
    (camera.folder / "copied.png").touch()
    (camera.folder / "copied.png").chmod(0o600)
    (camera.folder / "temporary.png").rename(camera.folder / "final.png")
    camera.settle()
    (camera.folder / "done").mkdir()
    (camera.folder / "copied.png").rename(camera.folder / "done/copied.png")
    camera.settle()
    assert [camera.rows(name) for name in ("copied", "final")] == [["ok"]] * 2


@pytest.mark.parametrize(("place", "start"), [("camera", 0), ("share", 999)])
def test_a_file_that_is_written_under_a_working_name_is_one_part(place, start, request, plates):
    camera, frame = request.getfixturevalue(place), plates.good()
    path = camera.folder / "working.png"
    with path.open("wb", buffering=0) as file:
        file.write(frame[:start])
        camera.settle()
        with paused(camera.server):
            file.write(frame[start:])
            file.close()
            path.rename(camera.folder / f"finished-{start}.png")
    camera.wait_for(f"finished-{start}")  # On a share, a later file can be judged first.
    camera.settle()
    assert (camera.rows("working"), camera.rows(f"finished-{start}")) == ([], ["ok"])


def test_new_moved_and_linked_subfolders_are_watched(camera, plates, tmp_path):
    for name in ("outside", "linked"):
        (tmp_path / name).mkdir()
    (camera.folder / "new/deep").mkdir(parents=True)
    folders = {"a": camera.folder / "new/deep", "b": tmp_path / "outside", "c": tmp_path / "linked"}
    for name, folder in folders.items():
        (folder / f"{name}.png").write_bytes(plates.good())
    folders["b"] = folders["b"].rename(camera.folder / "outside")
    links = {"linked": folders["c"], "twin": folders["a"], "loop": ".", "up": ".."}
    for name, target in (links | {"log": camera.server.folder}).items():
        (camera.folder / name).symlink_to(target)
    assert [camera.wait_for(name) for name in folders] == [["ok"]] * 3
    with paused(camera.server):  # Only events can tell of the first of each two.
        for name, folder in [*folders.items()] * 2:
            (folder / f"{name}.png").write_bytes(plates.faulty())
    assert [camera.wait_for(name, 3) for name in folders] == [["ok", "error", "nok"]] * 3
    judged = {Path(file).parent.name for (file,) in camera.server.logged("file") if file}
    assert judged == {"hot", "deep", "outside", "linked"}


def test_a_file_that_is_written_in_pieces_or_is_too_large(camera, plates):
    whole = plates.faulty()
    (camera.folder / "pieces.png").write_bytes(whole[:999])
    (camera.folder / "large.png").write_bytes(bytes(1_000_001))
    assert "--max-megabytes" in camera.wait_for("large", 1, "reason")[0]
    with (camera.folder / "pieces.png").open("ab") as file:
        file.write(whole[999:])
    camera.settle()
    assert camera.rows("pieces") == ["nok"]


def test_files_are_found_when_the_systems_queue_overflows(camera, plates):
    limit = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    notes = [camera.folder / name for name in ("a.txt", "b.txt")]
    with paused(camera.server):
        for number in range(limit + 1):
            notes[number % 2].touch()
        (camera.folder / "untold.png").write_bytes(plates.faulty())
    assert camera.wait_for("untold") == ["nok"]
    assert "dropped file events" in camera.rows(None, "reason")[0]


def test_without_events_every_frame_that_a_scan_sees_is_judged_whole(share, plates):
    frame = plates.faulty()
    file, rest = half_write(share.folder / "stalled.bmp", frame)
    with file:
        share.settle()
        share.settle()
        assert share.rows("stalled") == []
        file.write(rest)
    assert share.wait_for("stalled", 1, "image_sha256") == [sha256(saved(frame, "BMP"))]
    soon(lambda: health(share.server)["queue"] == 0)
    share.rename_in("latest.png", plates.faulty())
    soon(lambda: health(share.server)["queue"] or share.rows("latest"))
    share.rename_in("latest.png", plates.good())
    assert share.wait_for("latest", 2) == ["nok", "ok"]


def test_a_backlog_shows_and_holds_up_no_new_part_and_none_is_judged_twice(plates, tmp_path):
    camera, count = Camera(tmp_path, plates, plates.model), 250
    server, frame = camera.server, plates.faulty()
    for number in range(count):
        (camera.folder / f"{number}.png").write_bytes(frame)
    written_at = time.time()
    (camera.folder / "notes.txt").touch()
    (camera.folder / "swapped.bmp").write_bytes(saved(plates.good(), "BMP"))
    os.utime(camera.folder / "swapped.bmp", (1, 1))
    file, rest = half_write(camera.folder / "stalled.bmp", frame)
    with server, file:
        soon(lambda: metric(server, "coach_queue") > count / 2)
        assert "backlog" in health(server)["problems"][0]
        camera.wait_for("0")
        with paused(server):
            judged = len(server.logged("id"))
            camera.rename_in("new.png", plates.good())
        assert camera.wait_for("new", 1, "id")[0] < judged + 20 < count
        server.process.kill()
        file.write(rest)
    with (camera.folder / "swapped.bmp").open("r+b") as file:
        file.write(saved(frame, "BMP"))
    os.utime(camera.folder / "swapped.bmp", (1, 1))
    os.utime(camera.folder / "0.png")
    before = hashes_below(camera.folder)
    with server:
        soon(lambda: len(server.logged("id")) >= count + 4 and not health(server)["queue"])
        assert health(server)["status"] == "ok"
    expected = [*((str(number), "nok") for number in range(count)), ("stalled", "nok")]
    expected += [("new", "ok"), ("swapped", "ok"), ("swapped", "nok")]
    assert sorted(server.logged("part_id, verdict")) == sorted(expected)
    assert hashes_below(camera.folder) == before
    ((judged_at, milliseconds),) = camera.rows(str(count - 1), "time, milliseconds")
    assert datetime.fromisoformat(judged_at).timestamp() - milliseconds / 1000 < written_at + 0.1


def test_a_file_that_never_becomes_whole_is_an_error_and_is_not_judged_half_written(camera):
    assert "not an image" in camera.wait_for("junk", 1, "reason")[0]
    ((reason, image),) = camera.wait_for("stalled", 1, "reason, image_sha256")
    assert ("did not finish" in reason, image) == (True, None)
    file, rest = camera.stalled
    with file:
        file.write(rest)
    assert camera.wait_for("stalled", 2) == ["error", "nok"]
    assert camera.rows("retimed") == ["ok"]  # To the system, that was a write with no close.
