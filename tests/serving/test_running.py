"""A server through promotions, damage, restarts and a full disk."""

import json
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import pytest

from benchmarks.line import Client, Server
from coach_pipeline import ModelError, load_model
from coach_pipeline.serving.hot_folder import SETTLE_SECONDS
from coach_pipeline.serving.log_history import find_parts
from coach_pipeline.serving.part_log import PartLog
from tests.support.helpers import coach, hashes_below, run, wait_until


def wait_for_version(server, number):
    wait_until(lambda: server.ask("/health")[1]["model_version"] == number)


def test_it_follows_current_and_each_part_can_be_traced(stored, photos):
    registry, body, answers = stored.registry("parts"), photos[0].read_bytes(), []

    def send(port):
        client = Client(port)
        while not is_done:
            answers.append(client.ask("/inspect", body))

    with (
        Server(stored.folder / "inspections/parts", "parts") as server,
        ThreadPoolExecutor() as pool,
    ):
        is_done, senders = False, []
        try:
            senders += [pool.submit(send, server.port) for _ in range(2)]
            wait_until(lambda: answers)
            assert (
                coach("models", "threshold", "parts", 0.999, "--reason=Too strict").exit_code == 0
            )
            wait_for_version(server, 2)
            assert server.ask("/inspect?part_id=P-2", photos[1].read_bytes())[1]["verdict"] == "ok"
            assert coach("models", "rollback", "parts", "--reason=Escapes").exit_code == 0
            wait_for_version(server, 1)
        finally:
            is_done = True
        assert [sender.result() for sender in senders] == [None, None]
        right = {n: load_model(registry.path(n)).inspect(body).to_dict() for n in (1, 2)}
        assert right[1]["score"] != right[2]["score"]
        for status, answer in answers:
            assert (status, right[answer["model_version"]].items() <= answer.items()) == (200, True)

        registry.make_current(2)
        wait_for_version(server, 2)
        shutil.copytree(registry.path(1), registry.path(3))
        (registry.path(3) / "model.onnx").unlink()
        registry.switch(3, "promote")
        (problem,) = wait_until(lambda: server.ask("/health")[1]["problems"])
        assert ("model.onnx is missing" in problem, problem in server.messages) == (True, True)
        assert server.ask("/inspect", body)[1]["model_version"] == 2

    for words in ("P-2", photos[1]):
        (part,) = json.loads(coach("trace", words, "--json").stdout)["inspections"]
        switch = part["put_live"]
        assert (part["model_version"], switch["reason"], switch["pinned_from"]) == (
            2,
            "Too strict",
            1,
        )
        assert switch["user"].startswith(run("id", "-un").stdout.strip() + "@")
    assert "promote by" in coach("trace", "P-2").stdout
    assert "No part with" in coach("trace", "P-3").stderr


def test_a_watched_file_is_judged_once_it_is_whole_and_only_once(stored, photos, tmp_path):
    (hot := tmp_path / "hot/monday").mkdir(parents=True)
    whole, server = photos[0].read_bytes(), Server(tmp_path / "log", "parts", "--watch", hot.parent)
    (hot / "junk.png").write_text("never an image")
    (hot / "notes.txt").touch()
    (hot / "slow.jpg").write_bytes(whole[:999])
    for number in range(30):
        (hot / f"{number}.jpg").write_bytes(whole)
    with server:
        wait_until(lambda: server.logged("id"))
        server.process.kill()
    with server:
        wait_until(lambda: len(server.logged("id")) >= 30)
        time.sleep(SETTLE_SECONDS)
        (hot / "slow.jpg").write_bytes(whole)
        (hot / "0.jpg").write_bytes(photos[1].read_bytes())  # A camera that reuses its names.
        before = hashes_below(hot)
        wait_until(lambda: len(server.logged("id")) >= 33)
    expected = [("junk", "error"), *((str(name), "nok") for name in ["slow", 0, *range(30)])]
    assert sorted(server.logged("part_id, verdict")) == sorted(expected)
    assert hashes_below(hot) == before


@pytest.mark.mounts
def test_a_full_disk_stops_the_log_and_not_the_line(stored, photos, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    assert run("mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk).returncode == 0
    try:
        with Server(tmp_path, "parts", "--log", disk) as server:
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))
            status, answer = server.ask("/inspect", photos[0].read_bytes())
            assert (status, answer["verdict"], answer["logged"]) == (200, "nok", False)
            assert "NOT being logged" in server.messages
            assert server.ask("/health")[1]["status"] == "degraded"
            assert b"coach_unlogged_parts_total 1" in server.ask("/metrics")[1]
            (disk / "filler").unlink()
            wait_until(lambda: server.ask("/inspect", photos[0].read_bytes())[1]["logged"])
            assert server.ask("/health")[1]["status"] == "ok"
    finally:
        run("umount", disk)


def test_watched_parts_are_printed_and_a_stalled_reader_stops_nothing():
    script = """if True:
        import time
        from coach_pipeline.serving.printer import Printer
        printer = Printer()
        printer.print({"verdict": "ok"})
        time.sleep(0.5)
        for _ in range(3000):
            printer.print({"reason": "x" * 1000})
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=PIPE, stderr=PIPE) as process:
        assert process.wait(60) == 0
        assert json.loads(process.stdout.readline()) == {"verdict": "ok"}
        assert b"missing from stdout" in process.stderr.read()


def add(log, verdict, size=4096, part_id=None):
    row = {"time": "now", "verdict": verdict, "part_id": part_id, "model_sha256": "m"}
    return log.add(row, {"sha256": "m"}, bytes(size), ".png")


def test_rejects_and_a_sample_are_kept_under_the_cap_by_two_servers(tmp_path):
    first, second = (PartLog(tmp_path, 5 * 4096, keep_every=3) for _ in range(2))
    for verdict in ("ok", "ok", "ok", "ok", "nok", "error"):
        add(first, verdict, part_id="\udcff")

    def kept():
        return sorted(path.stem for path in tmp_path.glob("images/*"))

    assert kept() == ["1-ok", "4-ok", "5-nok", "6-error"]
    assert (add(second, "nok", 3 * 4096), add(second, "nok", 6 * 4096)) == (True, True)
    assert kept() == ["5-nok", "6-error", "7-nok"]
    parts = find_parts(tmp_path, "\udcff", None)
    assert [bool(part["image"]) for part in parts] == [False] * 4 + [True] * 2


def test_a_newer_or_damaged_log_is_left_alone(tmp_path):
    sqlite3.connect(path := tmp_path / "log.sqlite").execute("PRAGMA user_version = 2").close()
    for content, words in ((path.read_bytes(), "Upgrade coach"), (b"junk" * 99, "not a database")):
        path.write_bytes(content)
        log = PartLog(tmp_path, 0, 0)
        assert (add(log, "ok"), words in log.error, path.read_bytes()) == (False, True, content)
        with pytest.raises(ModelError, match=words):
            find_parts(tmp_path, "", None)
