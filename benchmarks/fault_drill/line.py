"""Faults beside the pipeline: the server, `coach labels add` and a promotion are killed at work."""

import json
import random
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.deployment import wait_until
from benchmarks.fault_drill.pipeline import Fault
from benchmarks.line import Client, Server, distinct_frame, read_parts
from benchmarks.measure import COACH
from coach_pipeline import CoachError, load_model
from coach_pipeline.datasets.synthetic import write_synthetic_scratches
from coach_pipeline.home.layout import Home
from coach_pipeline.locks import is_held

NAME = "parts"
_SAMPLE = Path(__file__).parents[2] / "tests" / "stored" / "manifest-3.tar.xz"
_SWITCH_FOR_EVER = f"""
import itertools
from coach_pipeline.home.layout import Home
for number in itertools.cycle((1, 2)):
    Home().registry({NAME!r}).make_current(number)
    print(number, flush=True)
"""
# What a promotion would be without its atomic rename.
BROKEN_PROMOTION = """
from coach_pipeline.home.registry import Registry, settle_draft
def switch(self, number, action, reason=None):
    previous, log = self.current_number(), self.switches()
    self.current.unlink(missing_ok=True)
    log.write_draft(self.folder, action, number, previous, reason)
    self.current.symlink_to(f"versions/{number}")
    settle_draft(self.folder, number)
Registry.switch = switch
"""


def install_model(home: Path) -> None:
    """Put a tiny detector into the home, in two versions, with its dataset."""
    with TemporaryDirectory() as scratch:
        subprocess.run(["tar", "-xf", _SAMPLE, "-C", scratch], check=True)
        for part in ("models", "datasets"):
            shutil.copytree(Path(scratch, part, NAME), home / part / NAME, symlinks=True)
    (home / "datasets" / NAME / "coach.yaml").write_text("auto_train: false\n")
    subprocess.run([COACH, "models", "threshold", NAME, "0.5"], check=True, capture_output=True)


class Line:
    def __init__(self, home: Home, scratch: Path, chance: random.Random, prelude: str) -> None:
        """`prelude` is code that the promoting process runs first."""
        self._home = home
        self._scratch = scratch
        self._chance = chance
        self._prelude = prelude
        self._server = Server(scratch / "server", NAME, f"--log={home.inspections(NAME)}")
        self._photo = min(home.datasets.glob(f"{NAME}/valid/*.jpg")).read_bytes()
        self._numbers = count()
        self._logged = set[str]()
        self._added: dict[int, int] = {}
        self.failures = set[str]()
        self.switches = 0

    def faults(self) -> dict[str, Fault]:
        return {
            "kill the server": self._kill_the_server,
            "kill coach labels add": self._kill_labels_add,
            "kill a promotion": self._kill_a_promotion,
        }

    @contextmanager
    def running(self) -> Iterator[None]:
        """Send parts throughout, and look at `current` hundreds of times a second."""
        stop = threading.Event()
        threads = [threading.Thread(target=f, args=[stop]) for f in (self._send, self._watch)]
        with self._server:
            for thread in threads:
                thread.start()
            try:
                yield
            finally:
                stop.set()
                for thread in threads:
                    thread.join()

    def check(self) -> None:
        logged = set(self._logged)
        rows = read_parts(self._home.inspections(NAME), "part_id")
        if lost := logged - {part_id for (part_id,) in rows}:
            self.failures.add(f"The log has lost rows that were acknowledged, such as {min(lost)}.")
        try:
            if load_model(self._home.registry(NAME).current).inspect(self._photo).score is None:
                self.failures.add("The current model gives no verdict.")
            sets = {one.number: one.samples for one in self._home.labels(NAME).sets()}
            for sample in (sample for samples in sets.values() for sample in samples):
                sample.read()
        except CoachError as error:
            self.failures.add(str(error))
            return
        for number, images in self._added.items():
            if len(sets.get(number, ())) != images:
                self.failures.add(f"The label set {number} was acknowledged, and is not whole.")

    def summary(self) -> str:
        return (
            f"Acknowledged: {len(self._logged):,} log rows, {len(self._added)} label sets and "
            f"{self.switches:,} switches of the current version"
        )

    def _send(self, stop: threading.Event) -> None:
        while not stop.wait(0.5):
            with suppress(OSError, HTTPException):  # It has been killed.
                self._send_part(Client(self._server.port))

    def _send_part(self, client: Client) -> None:
        number = next(self._numbers)
        part_id = f"part-{number}"
        frame = distinct_frame(self._photo, number)
        _, answer = client.ask(f"/inspect?part_id={part_id}", frame)
        if answer["logged"]:
            self._logged.add(part_id)

    def _watch(self, stop: threading.Event) -> None:
        links = [self._home.registry(name).current for name in self._home.dataset_names()]
        while not stop.wait(0.003):
            for link in links:
                if not (link / "model.json").exists():
                    self.failures.add(f"For a moment, {link} led to no model.")

    def _kill_the_server(self) -> bool:
        before = len(self._logged)
        wait_until(lambda: len(self._logged) > before, 120)
        threading.Timer(self._chance.uniform(0.1, 0.5), self._server.process.kill).start()
        with suppress(OSError, HTTPException):
            client = Client(self._server.port)
            while True:  # Flat out, so that it dies in the middle of one.
                self._send_part(client)
        self._server.process.wait()
        self._server.__enter__()
        return True

    def _kill_labels_add(self) -> bool:
        """Kill it as it writes. The same command must then add the set, or say that it has."""
        seed = next(self._numbers)
        store = self._home.labels(NAME)
        export = self._scratch / f"export-{seed}"
        write_synthetic_scratches(export, train=12, valid=0, seed=1000 + seed)
        command = [str(COACH), "labels", "add", NAME, str(export / "train"), "--json"]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as adding:
            while adding.poll() is None and not is_held(store.folder / ".lock"):
                time.sleep(0.0005)
            time.sleep(self._chance.uniform(0, 0.01))
            adding.kill()
        result = json.loads(subprocess.run(command, capture_output=True).stdout)
        if result["ok"] or "was added before" in result["error"]:
            self._added[store.sets()[-1].number] = 12
        else:
            self.failures.add(result["error"])
        return True

    def _kill_a_promotion(self) -> bool:
        command = [sys.executable, "-c", self._prelude + _SWITCH_FOR_EVER]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as switching:
            assert switching.stdout
            first = switching.stdout.readline()
            time.sleep(self._chance.uniform(0.1, 0.5))
            switching.kill()
            self.switches += len([first, *switching.stdout])
        return True
