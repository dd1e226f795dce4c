"""A server through promotions, damage and a full disk."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import pytest

from benchmarks.line import Client, Server, read_parts
from coach_pipeline import load_model
from tests.station.support import soon
from tests.support.helpers import coach, run


def wait_for_version(server, number):
    soon(lambda: server.ask("/health")[1]["model_version"] == number)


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
            soon(lambda: answers)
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
        (problem,) = soon(lambda: server.ask("/health")[1]["problems"])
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


@pytest.mark.mounts
def test_a_full_disk_stops_the_log_and_not_the_line(stored, photos, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    assert run("mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk).returncode == 0
    try:
        with Server(tmp_path, "parts", "--log", disk) as server:
            (disk / "most").write_bytes(bytes(shutil.disk_usage(disk).free - 150_000))
            (problem,) = soon(lambda: server.ask("/health")[1]["problems"])
            assert "nearly full" in problem
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))
            status, answer = server.ask("/inspect", photos[0].read_bytes())
            assert (status, answer["verdict"], answer["logged"]) == (200, "nok", False)
            assert "NOT being logged" in server.messages
            assert server.ask("/health")[1]["status"] == "degraded"
            assert b"coach_unlogged_parts_total 1" in server.ask("/metrics")[1]
            for name in ("most", "filler"):
                (disk / name).unlink()
            soon(lambda: server.ask("/inspect", photos[0].read_bytes())[1]["logged"])
            soon(lambda: server.ask("/health")[1]["status"] == "ok")
            assert read_parts(disk, "time")[0] == (answer["time"],)
    finally:
        run("umount", disk)


def test_watched_parts_are_printed_and_a_stalled_reader_stops_nothing():
    script = """if True:
        import time
        from coach_runtime.station.watched_folder import Printer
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
