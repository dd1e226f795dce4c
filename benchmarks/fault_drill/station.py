"""Faults in a station, which takes frames from two RTSP streams and answers a simulated PLC."""

import random
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks import station
from benchmarks.deployment import wait_until
from benchmarks.fault_drill.pipeline import Fault
from coach_pipeline.home.layout import Home

_FAULTS = ("kill the station", "kill a camera", "stall the model")
_SECONDS_PER_PART = 0.5
_RECOVERY_SECONDS = 120


def install_models(home: Path, folder: Path) -> None:
    """Train the belt's models in the folder, unless it has them, and copy them into the home."""
    for name in station.train_models(folder):
        shutil.copytree(folder / "home/models" / name, home / "models" / name, symlinks=True)


class Station:
    """Its models and its log are in the home, so a full disk strikes it too."""

    def __init__(self, home: Home, folder: Path, chance: random.Random) -> None:
        folder.mkdir()
        self._folder = folder
        self._log = home.inspections("station")
        self._chance = chance
        self._judged = 0  # Parts in a row.
        self.failures = set[str]()
        self.summary = ""

    def faults(self) -> dict[str, Fault]:
        return {name: partial(self._strike, name) for name in _FAULTS}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Trigger throughout. Then compare what the PLC was told with the belt and the log."""
        stop = threading.Event()
        plc = threading.Thread(target=self._trigger, args=[stop])
        with ExitStack() as stack:
            self._line = station.Line(self._folder, self._log, stack)
            plc.start()
            try:
                yield
                self._wait_until_well()
            finally:
                stop.set()
                plc.join()
            self._line.stop()
        found = station.audit(self._line)
        self.failures |= {f"{n}: {count}" for n, count in found.items() if n.startswith("WRONG")}
        self.summary = f"The station: {station.describe(found)}"

    def _trigger(self, stop: threading.Event) -> None:
        while not stop.wait(_SECONDS_PER_PART):
            told = self._line.next_part()
            self._judged = self._judged + 1 if told and told.verdict != "error" else 0

    def _strike(self, name: str) -> bool:
        # This also gives rows that a full disk held back the time to be written.
        self._wait_until_well()
        begin, end = station.faults_of(self._line)[name]
        self._during_a_part(begin)
        time.sleep(self._chance.uniform(0.3, 2.5))
        end()
        self._wait_until_well()
        return True

    def _during_a_part(self, fault: Callable[[], object]) -> None:
        count = self._line.count
        while self._line.count == count:
            time.sleep(0.001)
        time.sleep(self._chance.uniform(0, 0.1))
        fault()

    def _wait_until_well(self) -> None:
        self._judged = 0
        try:
            wait_until(lambda: self._judged >= 3, _RECOVERY_SECONDS)
        except TimeoutError:
            self.failures.add(f"The station judged no parts for {_RECOVERY_SECONDS} seconds.")
