"""What a fleet costs beside training: many datasets at once, with a trainer that only emits events.

Usage: python -m benchmarks.fleet [DATASETS]
"""

import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil
import psycopg2

from benchmarks.deployment import FINISHED, Deployment, wait_until
from benchmarks.stand_in import recipe
from coach_pipeline.defs.fleet.services import reach_services
from coach_pipeline.home.layout import Home

WORKERS = 4
_START_SECONDS = 10
_SIGNS = {
    "postgres": "PostgreSQL",
    "redis-server": "Redis",
    "worker": "Workers",
    "--multiprocessing-fork": "Run processes",
    "dagster._daemon": "Daemon",
    "coach_pipeline.defs.server": "Webserver",
    "grpc": "Sensors",
}
_CONNECTIONS = "select count(*) - 1 from pg_stat_activity where backend_type = 'client backend'"
_STATUSES = "select status, count(*) from runs group by status"


def part_of(process: psutil.Process) -> str:
    """By its own command line, or else its nearest ancestor's."""
    for one in (process, *process.parents()):
        words = {one.name(), *one.cmdline()}
        if part := next((part for sign, part in _SIGNS.items() if sign in words), None):
            return part
    return "Other"


class Usage:
    """CPU seconds of each part, those of its ended children included, and peak memory."""

    def __init__(self, root: int) -> None:
        self._root = psutil.Process(root)
        self.peak_run_mb = 0.0

    def seconds(self) -> Counter[str]:
        used = Counter[str]()
        for process in self._root.children(recursive=True):
            with suppress(psutil.Error):
                part, times = part_of(process), process.cpu_times()
                used[part] += times.user + times.system
                # The code server, which runs the sensors, starts a process for each run.
                heirs = "Run processes" if part == "Sensors" else part
                used[heirs] += times.children_user + times.children_system
        return used

    def note_memory(self) -> None:
        for process in self._root.children(recursive=True):
            with suppress(psutil.Error):
                if part_of(process) == "Run processes":
                    self.peak_run_mb = max(self.peak_run_mb, process.memory_info().rss / 1e6)


def main(count: int, folder: Path) -> None:
    recipe.install(folder / "site")
    home = Home(folder / "home")
    home.datasets.mkdir(parents=True)
    (home.folder / "coach.yaml").write_text("model: stand-in\nrunner: podman\nsettle_seconds: 1\n")
    with Deployment(home.folder, folder / "log", "fleet", f"--workers={WORKERS}") as fleet:
        wait_until(lambda: fleet.ticks("dataset_folders"), 600)
        services, usage = reach_services(home), Usage(fleet.process.pid)
        assert services

        def ask(query: str) -> Any:
            with closing(psycopg2.connect(services.postgres)) as database:
                (cursor := database.cursor()).execute(query)
                return cursor.fetchall()

        def database_bytes() -> int:
            return int(ask("select pg_database_size(current_database())")[0][0])

        time.sleep(_START_SECONDS)
        size, before, machine = database_bytes(), usage.seconds(), psutil.cpu_times()
        began, statuses, connections = time.monotonic(), dict[str, int](), 0
        for number in range(count):
            (home.datasets / f"set-{number}").mkdir()
            (home.datasets / f"set-{number}" / recipe.DATA).write_text(str(number))
        while sum(statuses.get(status, 0) for status in FINISHED) < count:
            time.sleep(5)
            usage.note_memory()
            statuses = dict(ask(_STATUSES))
            connections = max(connections, ask(_CONNECTIONS)[0][0])
            print(f"{time.monotonic() - began:.0f} s: {statuses}", file=sys.stderr, flush=True)
        seconds, used, after = time.monotonic() - began, usage.seconds(), psutil.cpu_times()
        used.subtract(before)
        idle = (after.idle - machine.idle) / (sum(after) - sum(machine))
        growth = (database_bytes() - size) / count
        (events,) = ask("select count(*) from event_logs")[0]
        print(f"Runs: {statuses}. Promoted: {len(list(home.folder.glob('models/*/current')))}.")
        print(f"{seconds:.0f} s, {count / seconds * 60:.1f} runs a minute.")
        print(f"The {os.cpu_count()} cores were {1 - idle:.0%} busy.")
        print(f"Database: {growth / 1e3:.0f} KB and {events / count:.0f} events a run.")
        print(f"At most {connections} connections to it.")
        print(f"A run's process peaks at {usage.peak_run_mb:.0f} MB. CPU seconds a run:")
        for part, spent in used.most_common():
            print(f"  {part}: {spent / count:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 200, Path(scratch))
