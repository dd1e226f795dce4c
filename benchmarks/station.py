"""A station between two real RTSP streams, a real broker and a simulated PLC.

python -m benchmarks.station FOLDER latency [MODEL IMAGES]
python -m benchmarks.station FOLDER triggers [COUNT]
python -m benchmarks.station FOLDER faults [COUNT [SEED]] [--break-freshness]

FOLDER keeps two small models of a synthetic belt. `faults` needs root, to mount a small disk.
"""

import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks import belt, peers
from benchmarks.line import Server
from benchmarks.measure import coach
from coach_runtime import load_model
from coach_runtime.locations import find_model
from coach_runtime.models.image_model import ImageModel
from coach_runtime.station.simulated_plc import FAILURES, Result, SimulatedPlc

DEADLINE_MS = 500
LATENCY_MS = 30  # Of the belt's cameras, on loopback, with some to spare.
JOBS = {1: "dark", 2: "bright"}  # Each rejects one kind of spot.
_PARTS_IN_A_JOB = 500
_TIMED_PARTS = 1000
_PASSWORD = "only-for-this-trial"


class Line:
    """The belt, its cameras, the broker and the station. The PLC's record is in `told`."""

    def __init__(self, folder: Path, log: Path, stack: ExitStack) -> None:
        self.folder = folder
        self.log = log
        self.belt = belt.Belt(folder / "belt")
        rtsp, mqtt, self.port = (peers.free_port() for _ in range(3))
        self.rtsp_server = stack.enter_context(peers.rtsp_server(folder, rtsp, _PASSWORD))
        self.cameras = [stack.enter_context(self.belt.camera(view, rtsp)) for view in belt.VIEWS]
        self.broker = stack.enter_context(peers.broker(folder, mqtt))
        source = f"rtsp://station:{_PASSWORD}@127.0.0.1:{rtsp}"
        settings = {
            "deadline_ms": DEADLINE_MS,
            "cameras": {
                v: {"source": f"{source}/{v}", "latency_ms": LATENCY_MS} for v in belt.VIEWS
            },
            "jobs": {number: dict.fromkeys(belt.VIEWS, name) for number, name in JOBS.items()},
            "modbus": {"port": self.port},
            "mqtt": {"port": mqtt},
        }
        (file := folder / "station.yaml").write_text(json.dumps(settings))
        serve = [sys.executable, "-m", "benchmarks.faulty_station", folder, "--station", file]
        self.station = stack.enter_context(
            peers.Peer([*serve, "--port=0", "--log", log], self.port)
        )
        self.told: dict[int, Result] = {}
        self.count = 0
        self._plc = SimulatedPlc(self.port, timeout=3)
        stack.callback(self._plc.close)

    def job_of(self, number: int) -> int:
        return 1 + number // _PARTS_IN_A_JOB % len(JOBS)

    def is_good(self, number: int) -> bool:
        return all(belt.spot_on(number, view) != JOBS[self.job_of(number)] for view in belt.VIEWS)

    def next_part(self) -> Result | None:
        """Bring a part and trigger, Ready or not. Return None if the station does not answer."""
        self.count += 1
        number = self.count
        try:
            self._plc.choose_job(self.job_of(number))
            self._plc.name_part(str(number))
            self.belt.bring(number)
            began = time.perf_counter()
            self._plc.trigger()
            self.told[number] = self._plc.wait_for_result(began)
            self._plc.acknowledge()
        except FAILURES:
            self._plc.close()
        if number not in self.told or self.told[number].verdict == "error":
            time.sleep(0.05)
        return self.told.get(number)

    def recover(self) -> None:
        """Go on until three parts in a row are judged."""
        end = time.monotonic() + 60
        while not all((told := self.next_part()) and told.verdict != "error" for _ in range(3)):
            if time.monotonic() > end:
                sys.exit("Failed: the station did not recover within a minute.")

    def stop(self) -> None:
        self.station.process.terminate()
        self.station.process.wait(60)


def audit(line: Line) -> Counter[str]:
    """Compare what the PLC was told with the belt, the log and the frames that it kept."""
    found = Counter[str]()
    with closing(sqlite3.connect(line.log / "log.sqlite")) as log:
        query = "SELECT part_id, id, verdict, job, milliseconds, acknowledged FROM parts"
        rows = log.execute(query).fetchall()
        query = (
            "SELECT name, json_extract(facts, '$.name') FROM views JOIN models ON model_sha256 = "
            "sha256 LEFT JOIN kept_images USING (part, view) WHERE part = ?"
        )
        views = {row[1]: log.execute(query, [row[1]]).fetchall() for row in rows}
    logged = {int(row[0]): row[1:] for row in rows}
    found["WRONG: two rows for one trigger"] = len(rows) - len(logged)
    for number, (_, _, _, _, acknowledged) in logged.items():
        if number not in line.told:
            found["WRONG: acknowledged, but not told" if acknowledged else "cut off by a kill"] += 1
    for number, told in line.told.items():
        found[told.verdict] += 1
        if number not in logged or logged[number][1:3] != (told.verdict, line.job_of(number)):
            found["WRONG: the log disagrees with the PLC"] += 1
            continue
        if told.verdict == "error":
            continue
        id_, _, _, milliseconds, _ = logged[number]
        found["WRONG: after the deadline"] += milliseconds > DEADLINE_MS
        found["WRONG: OK for a faulty part"] += told.verdict == "ok" and not line.is_good(number)
        found["NOK for a good part"] += told.verdict == "nok" and line.is_good(number)
        for name, model in views[id_]:
            found["WRONG: another job's model"] += model != JOBS[line.job_of(number)]
            with suppress(OSError), Image.open(line.log / "images" / str(name)) as frame:
                found["WRONG: another part's frame"] += belt.number_in(frame) != number
                found["frames read"] += 1
    return +found


def describe(found: Counter[str]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in sorted(found.items()))


def report(found: Counter[str]) -> None:
    print(describe(found))
    if any(name.startswith("WRONG") for name in found):
        sys.exit("Failed.")
    print("Passed.")


def measure_latency(folder: Path, model_name: str = JOBS[1], images: str | None = None) -> None:
    """Time the same files through the station and through `inspect`, in turns."""
    camera = Path(images or folder.parent / JOBS[1] / "valid").absolute()
    _, path = find_model(model_name)
    model = load_model(path)
    assert isinstance(model, ImageModel)
    model.warm_up()
    port = peers.free_port()
    settings = {"cameras": {"top": f"replay:{camera}"}, "jobs": {1: {"top": str(path)}}}
    (file := folder / "station.yaml").write_text(json.dumps(settings | {"modbus": {"port": port}}))
    frames = sorted(path for path in camera.iterdir() if path.suffix != ".json")
    times: dict[str, list[float]] = {"station": [], "inspect": []}
    with Server(folder / "log", "--station", file), closing(SimulatedPlc(port)) as plc:
        plc.wait_until(lambda signals: signals.ready)
        for number in range(_TIMED_PARTS):
            times["station"].append(plc.inspect().milliseconds)
            time.sleep(0.05)  # ONNX Runtime's threads spin a while, and the row is written.
            began = time.perf_counter()
            model.inspect(frames[number % len(frames)])
            times["inspect"].append(1000 * (time.perf_counter() - began))
            time.sleep(0.05)
    for name, each in times.items():
        print("{}: p50 {:.1f} ms, p99 {:.1f} ms".format(name, *np.percentile(each, [50, 99])))


def measure_triggers(folder: Path, count: str = "20000") -> None:
    with ExitStack() as stack:
        line = Line(folder, folder / "log", stack)
        line.recover()
        line.told.clear()
        first = line.count
        for done in range(1, int(count) + 1):
            line.next_part()
            if done % max(int(count) // 10, 1) == 0:
                megabytes = psutil.Process(line.station.process.pid).memory_info().rss / 1e6
                print(f"After {done:,} triggers: {megabytes:.0f} MB", flush=True)
        line.stop()
    with closing(sqlite3.connect(line.log / "log.sqlite")) as log, log:
        log.execute("DELETE FROM parts WHERE CAST(part_id AS INTEGER) <= ?", [first])
    times = [told.milliseconds for told in line.told.values()]
    print(
        "Trigger to ResultValid: p50 {:.0f} ms, p99 {:.0f}".format(*np.percentile(times, [50, 99]))
    )
    report(audit(line) + Counter({"WRONG: no answer": int(count) - len(line.told)}))


def drill(folder: Path, count: str = "200", seed: str = "1") -> None:
    rng = random.Random(seed)
    with ExitStack() as stack:
        line = Line(folder, stack.enter_context(_small_disk(folder / "log")), stack)
        faults = faults_of(line)
        chosen = [rng.choice(sorted(faults)) for _ in range(int(count))]
        line.recover()
        for name in chosen:
            begin, end = faults[name]
            delay, length = rng.uniform(0, 0.2), rng.choice([0.05, 0.3, 0.8, 2.5])
            timers = threading.Timer(delay, begin), threading.Timer(delay + length, end)
            for timer in timers:
                timer.start()
            while timers[1].is_alive():
                line.next_part()
            line.recover()
            if name == "fill the disk":
                time.sleep(1.5)  # A kill would lose the rows that still wait in memory.
        line.stop()
        print(", ".join(f"{name}: {times}" for name, times in sorted(Counter(chosen).items())))
        report(audit(line))


def faults_of(line: Line) -> dict[str, tuple[Callable[[], object], Callable[[], object]]]:
    """Return how each fault begins and ends."""
    stall, filler = line.folder / "stall", line.log / "filler"

    def fill() -> None:
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while file.write(bytes(1 << 20)):
                pass

    top, side = line.cameras
    return {
        "kill a camera": (top.kill, top.start),
        "kill the RTSP server": (line.rtsp_server.kill, line.rtsp_server.start),
        "freeze a camera": (side.freeze, side.thaw),
        "hold the streams up": (line.rtsp_server.freeze, line.rtsp_server.thaw),
        "kill the broker": (line.broker.kill, line.broker.start),
        "kill the station": (line.station.kill, line.station.start),
        "stall the model": (stall.touch, stall.unlink),
        "fill the disk": (fill, filler.unlink),
    }


@contextmanager
def _small_disk(folder: Path) -> Iterator[Path]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def train_models(folder: Path) -> list[str]:
    """Train each job's model in the folder's home, unless it is there. Return their names."""
    for kind in JOBS.values():
        if not (folder / kind).exists():
            belt.write_dataset(folder / kind, kind)
        if not (folder / "home/models" / kind / "current").exists():
            settings = "--set=preset=fast", "--set=unknown_defects=false"
            coach("train", folder / kind, *settings, COACH_HOME=str(folder / "home"))
    return list(JOBS.values())


def main(folder: Path, part: str, *arguments: str) -> None:
    os.environ["COACH_HOME"] = str(folder / "home")
    train_models(folder)
    work = folder / "work"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    if "--break-freshness" in arguments:
        (work / "stale").touch()
    parts: dict[str, Callable[..., None]]
    parts = {"latency": measure_latency, "triggers": measure_triggers, "faults": drill}
    parts[part](work, *(word for word in arguments if not word.startswith("--")))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), *sys.argv[2:])
