"""Faults at random moments, against a real daemon and podman, while models keep being trained.

Usage: python -m benchmarks.fault_drill [FAULTS] [SEED]. It needs root, to mount a small disk for
the home and fill it. It harms only the processes and containers of that home.
"""

import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.deployment import FINISHED, Deployment, wait_until
from benchmarks.measure import coach
from coach_pipeline import ModelError, RunContext, Trm
from coach_pipeline.execution.context import home_id
from coach_pipeline.execution.podman import podman
from coach_pipeline.tasks.sequences.sudoku import write_sudoku

NAME = "sudoku"
SETTINGS = "model: trm\nrunner: podman\nsettle_seconds: 1\nstart_from: current\n"
SETTINGS += "params: {num_epochs: 1, checkpoint_seconds: 1, moving_average: 0.9}\n"
GRACE_SECONDS = 30


class Drill:
    def __init__(self, ui: Deployment, seed: int) -> None:
        self.ui, self.random = ui, random.Random(seed)
        self.versions: set[Path] = set()
        self.bad_models: set[str] = set()
        self.left: set[str] = set()
        self.timers: list[threading.Timer] = []

    def unfinished(self) -> list[dict[str, str]]:
        runs = self.ui.runs()
        awaited = [
            run
            for run in runs
            if run["tags"].get("dagster/will_retry") == "true"
            and "dagster/auto_retry_run_id" not in run["tags"]
        ]
        return [run for run in runs if run["status"] not in FINISHED] + awaited

    def change_the_data(self) -> None:
        path = self.ui.home / "datasets" / NAME / "train.jsonl"
        lines = path.read_text().splitlines(keepends=True)
        self.random.shuffle(lines)
        count = len(self.ui.runs())
        path.write_text("".join(lines))
        wait_until(lambda: len(self.ui.runs()) > count, 180)

    def containers(self) -> set[str]:
        home = home_id(RunContext(".", cache_dir=self.ui.home / "cache"))
        return set(podman("ps", "-aq", f"--filter=label=coach.home={home}").stdout.split())

    def workers(self) -> list[psutil.Process]:
        claims, found = str(self.ui.home / "state" / "running"), []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if any(file.path.startswith(claims) for file in process.open_files()):
                    found.append(process)
        return found

    def must_end(self, containers: set[str]) -> None:
        timer = threading.Timer(
            GRACE_SECONDS, lambda: self.left.update(containers & self.containers())
        )
        timer.start()
        self.timers.append(timer)

    def kill_the_container(self) -> bool:
        self.must_end(containers := self.containers())
        return bool(containers) and podman("kill", *containers).returncode == 0

    def kill_the_worker(self) -> bool:
        containers, workers = self.containers(), self.workers()
        for worker in workers:
            worker.kill()
            self.must_end(containers)
        return bool(workers)

    def kill_the_daemon(self) -> bool:
        for process in psutil.Process(self.ui.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if "dagster._daemon" in process.cmdline():
                    process.kill()
                    time.sleep(10)  # Until the webserver has gone down with it.
                    return True
        return False

    def terminate(self) -> bool:
        started = [run["id"] for run in self.ui.runs() if run["status"] == "STARTED"]
        for run_id in started:
            self.must_end(self.containers())
            self.ui.terminate(run_id)
            wait_until(lambda: all(r["status"] != "CANCELING" for r in self.ui.runs()), 200)
        return bool(started)

    def fill_the_disk(self) -> bool:
        filler = self.ui.home / "filler"
        deadline = time.monotonic() + self.random.uniform(3, 10)
        with filler.open("wb", buffering=0) as file:
            while time.monotonic() < deadline:  # Again and again, as others free their space.
                try:
                    file.write(bytes(1 << 20))
                except OSError:
                    time.sleep(0.01)
        filler.unlink()
        return True

    def check_models(self) -> None:
        home = self.ui.home
        self.versions |= set(home.glob("models/*/versions/[0-9]*"))
        current = [home / "models" / NAME / "current"] * bool(self.versions)
        finished = [path.parent for path in home.glob("runs/*/*/model.json")]
        for folder in (*self.versions, *current, *finished):
            try:
                Trm.load(folder).infer([0] * 16)
            except ModelError as error:
                self.bad_models.add(str(error))

    def strike(self, fault: Callable[[], bool]) -> None:
        while True:
            if not self.unfinished():
                self.change_the_data()
            with suppress(TimeoutError):
                wait_until(self.workers, 30)
                time.sleep(self.random.uniform(0, 25))
                if self.workers() and fault():
                    return

    def cause(self, run_id: str) -> str:
        """What the run's page says went wrong. That it "was marked as failed" is no cause."""
        fields = "__typename ... on MessageEvent { message } "
        fields += "... on ExecutionStepFailureEvent { error { message causes { message } } }"
        wanted = f"... on EventConnection {{ events {{ {fields} }} }}"
        query = f'{{ logsForRun(runId: "{run_id}") {{ {wanted} }} }}'
        for event in self.ui.ask(query)["logsForRun"]["events"]:
            if error := event.get("error"):
                return " ".join([error, *error["causes"]][-1]["message"].split())[:200]
            text = event.get("message") or ""
            if event["__typename"] == "EngineEvent" and "Run execution process" in text:
                return text[:200]
            if event["__typename"] == "RunFailureEvent" and "marked as failed" not in text:
                return text[:200]
        return ""


def run(ui: Deployment, count: int, seed: int) -> bool:
    drill = Drill(ui, seed)
    wait_until(lambda: (ui.home / "models" / NAME / "current").exists(), 300)
    kinds = [drill.kill_the_container, drill.kill_the_worker, drill.kill_the_daemon]
    kinds += [drill.terminate, drill.fill_the_disk]
    faults = [kinds[number % len(kinds)] for number in range(count)]
    drill.random.shuffle(faults)
    for number, fault in enumerate(faults, start=1):
        drill.strike(fault)
        drill.check_models()
        print(f"{time.strftime('%X')} {number}. {fault.__name__.replace('_', ' ')}", flush=True)
    wait_until(lambda: not drill.unfinished(), 600)
    drill.change_the_data()  # After all that, an undisturbed run must still work.
    wait_until(lambda: not drill.unfinished(), 600)
    for timer in drill.timers:
        timer.join()
    drill.check_models()
    runs, left = ui.runs(), drill.left | drill.containers()
    causes = [drill.cause(run["id"]) for run in runs if run["status"] == "FAILURE"]
    print(*causes, *drill.bad_models, sep="\n")
    print(f"Runs: {dict(Counter(run['status'] for run in runs))}; the last: {runs[-1]['status']}")
    print(f"Failed with no cause: {causes.count('')}")
    print(f"Versions: {len(drill.versions)}; models lost or corrupt: {len(drill.bad_models)}")
    print(f"Containers left after {GRACE_SECONDS} s: {len(left)}")
    return all(causes) and not (drill.bad_models or left) and runs[-1]["status"] == "SUCCESS"


def main(count: int = 30, seed: int = 0) -> bool:
    coach("image", "build", "trm")
    scratch = Path(tempfile.mkdtemp(prefix="coach-drill-"))
    (home := scratch / "home").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", home], check=True)
    try:
        (home / "datasets").mkdir()
        (home / "coach.yaml").write_text(SETTINGS)
        write_sudoku(home / "datasets" / NAME, train=6000, held_out=200)
        print(f"Dagster's log is {scratch / 'log'}", flush=True)
        with Deployment(home, scratch / "log") as ui:
            return run(ui, count, seed)
    finally:
        subprocess.run(["umount", "--lazy", home], check=True)


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
