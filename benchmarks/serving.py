"""`coach serve` beside the library and `coach predict`, under promotions, junk and kills."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import psutil

from benchmarks.deployment import wait_until
from benchmarks.figures import Row, Workplace, spread, timed
from benchmarks.line import Client, Server, distinct_frame
from benchmarks.measure import COACH, coach
from benchmarks.runs import SERVED_SET, shared, trained
from coach_pipeline import load_model
from coach_pipeline.home.registry import Registry

_CLIENTS = 8
_TURNS = 3
_SWITCHES = 20
_REQUESTS = 20_000
_FILES = 1000
_KILLS = 10


class _Line:
    """A copy of a registry, and the test images."""

    def __init__(self, place: Workplace, part: str) -> None:
        run = trained(place, shared(place, SERVED_SET), "auto")
        self.folder = place.folder / part
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(run.home / "models", self.folder / "models", symlinks=True)
        self.registry = Registry(self.folder / "models" / SERVED_SET)
        self.images = sorted(shared(place, SERVED_SET).glob("test/images/*"))
        self.bodies = [image.read_bytes() for image in self.images]

    def coach(self, *arguments: str | Path) -> None:
        with mock.patch.dict(os.environ, COACH_HOME=str(self.folder)):
            coach(*arguments)

    def server(self, *arguments: object) -> Server:
        return Server(self.folder / "log", self.registry.current, *arguments)


def _route(body: bytes) -> str:
    """Give each image one id, so that the check for repeats is timed, and sees a retry."""
    return f"/inspect?part_id={hash(body)}"


def _load(port: int, bodies: Sequence[bytes]) -> list[tuple[int, Any]]:
    own = threading.local()

    def send(body: bytes) -> tuple[int, Any]:
        own.client = getattr(own, "client", None) or Client(port)
        status, answer = own.client.ask(_route(body), body)
        return status, _essence(answer)

    with ThreadPoolExecutor(_CLIENTS) as pool:
        return list(pool.map(send, bodies))


def _essence(answer: dict[str, Any]) -> tuple[Any, ...]:
    boxes = [one["box"] for one in answer.get("detections", ())]
    return answer["model_sha256"], answer["verdict"], answer["score"], boxes


def measure(place: Workplace) -> Iterator[Row]:
    line = _Line(place, "serving")
    line.coach("models", "threshold", SERVED_SET, "0.1")
    line.registry.roll_back()
    with line.server() as server:
        yield _latency(line, server)
        yield _throughput(line, server)
        yield _switches(line, server, place.scaled(_SWITCHES, least=2))


def _latency(line: _Line, server: Server) -> Row:
    model = load_model(line.registry.current)
    client = Client(server.port)
    model.inspect(line.bodies[0])
    pairs = [
        (timed(partial(client.ask, _route(body), body)), timed(partial(model.inspect, body)))
        for body in line.bodies * _TURNS
    ]
    (p50, own_p50), (p99, own_p99) = 1000 * np.percentile(pairs, [50, 99], axis=0)
    return Row(
        "One client, against `model.inspect`: p50, p99",
        f"{p50:.1f} ms, {p99:.1f} ms",
        f"{own_p50:.1f} ms, {own_p99:.1f} ms",
        f"{p50 - own_p50:+.1f} ms, {p50 / own_p50 - 1:+.0%}",
        "10% or 3 ms",
    )


def _throughput(line: _Line, server: Server) -> Row:
    """Time `coach predict` from its first line to its last, so that its start does not count."""
    photos = line.folder / "photos"
    photos.mkdir()
    for number, image in enumerate(line.images * 3):
        (photos / f"{number:04}{image.suffix}").symlink_to(image)
    command = list(map(str, [COACH, "predict", line.registry.current, photos, "--format=verdicts"]))
    ours, theirs = [], []
    differing = 0
    for _ in range(_TURNS):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            lines = [(time.perf_counter(), text) for text in process.stdout or ()]
        theirs.append((len(lines) - 1) / (lines[-1][0] - lines[0][0]))
        began = time.perf_counter()
        answers = _load(server.port, line.bodies * 3)
        ours.append(len(answers) / (time.perf_counter() - began))
        expected = [(200, _essence(json.loads(text))) for _, text in lines]
        differing += sum(a != b for a, b in zip(answers, expected, strict=True))
    return Row(
        "Eight clients, against `coach predict`",
        f"{median(ours):.1f} images/s; {differing} answers differ",
        f"{median(theirs):.1f} images/s",
        spread(ours, theirs),
        "0.9x",
    )


def _switches(line: _Line, server: Server, count: int) -> Row:
    bodies = line.bodies[:24]
    models = [load_model(line.registry.path(n)) for n in (1, 2)]
    right = [[(200, _essence(m.inspect(body).to_dict())) for m in models] for body in bodies]

    def switch() -> None:
        for number in islice(cycle((2, 1)), count):
            line.registry.make_current(number, "promote" if number == 2 else "rollback")
            wait_until(partial(lambda n: server.ask("/health")[1]["model_version"] == n, number))

    answers = list[tuple[int, Any]]()
    with ThreadPoolExecutor(1) as pool:
        switching = pool.submit(switch)
        while not switching.done():
            answers += _load(server.port, bodies * 4)
        switching.result()
    failed = sum(status != 200 for status, _ in answers)
    mixed = sum(answer not in pair for answer, pair in zip(answers, cycle(right)))
    return Row(
        f"{count} promotions and rollbacks under that load",
        f"{len(answers):,} requests: {failed} failed, {mixed} unlike their version's own answer",
        target="none",
    )


def measure_junk(place: Workplace) -> Iterator[Row]:
    line = _Line(place, "serving-junk")
    chance = random.Random(0)

    def body(number: int) -> bytes:
        whole = line.bodies[number % len(line.bodies)]
        cut = whole[: chance.randrange(len(whole) // 2)]
        return whole if number % 10 else chance.choice([cut, chance.randbytes(len(cut)), b""])

    requests = place.scaled(_REQUESTS)
    statuses = Counter[int]()
    megabytes = []
    with line.server() as server:
        for _ in range(10):
            answers = _load(server.port, [*map(body, range(requests // 10))])
            statuses.update(status for status, _ in answers)
            megabytes.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
    yield Row(
        f"{requests:,} requests, a tenth of them junk: memory at the end, against after a tenth",
        f"{megabytes[-1]:.0f} MB; statuses {dict(statuses)}",
        f"{megabytes[0]:.0f} MB",
        f"{megabytes[-1] / megabytes[0]:.2f}x",
        "flat, no 500",
    )


def measure_kills(place: Workplace) -> Iterator[Row]:
    line = _Line(place, "serving-kills")
    chance = random.Random(0)
    files = place.scaled(_FILES)
    kills = place.scaled(_KILLS)
    hot = line.folder / "hot"
    hot.mkdir()
    for number, body in zip(range(files), cycle(line.bodies)):
        (hot / f"{number:04}.png").write_bytes(distinct_frame(body, number))
    for goal in [*sorted(chance.sample(range(files * 3 // 4), kills)), files]:
        with line.server("--watch", hot) as server:
            wait_until(partial(lambda s, n: len(s.logged("id")) >= n, server, goal), 600)
            time.sleep(2 if goal == files else chance.random() / 10)
            server.process.kill()
    times = Counter(server.logged("file"))
    once = sum(count == 1 for count in times.values())
    yield Row(
        f"`kill -9` {kills} times while watching {files:,} files",
        f"{once:,} logged once, {len(times) - once} more often, {files - len(times)} never",
        target="each once",
    )


def measure_install(place: Workplace) -> Iterator[Row]:
    line = _Line(place, "serving-install")
    out = line.folder / "exported"
    venv = line.folder / "venv"
    line.coach("models", "export", SERVED_SET, "--out", out)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "-qr", out / "requirements.txt"], check=True)
    with Server(line.folder / "log", command=[venv / "bin/python", out / "serve.py"]) as server:
        status, _ = server.ask("/inspect", line.bodies[0])
    size = sum(path.lstat().st_size for path in venv.rglob("*")) / 1e6
    yield Row(
        "The line's install, with pip", f"{size:.0f} MB; it answers {status}", target="250 MB"
    )
