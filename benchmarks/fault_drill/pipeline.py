"""Faults in the pipeline, while it trains one model after another."""

import os
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.deployment import FINISHED, Deployment, wait_until
from coach_pipeline import ModelError, RunContext, Trm
from coach_pipeline.datasets.sudoku import write_sudoku
from coach_pipeline.training.context import home_id
from coach_pipeline.training.podman import podman

NAME = "sudoku"
_SETTINGS = """\
model: trm
start_from: current
params: {width: 48, layers: 1, latent_steps: 1, recursions: 2, learning_rate: 0.01,
  num_epochs: 6, checkpoint_seconds: 1, moving_average: 0.9}
"""
_GRACE_SECONDS, _MAX_DELAY_SECONDS, _END_SECONDS = 45, 20, 600

Fault = Callable[[], bool]  # False if there was nothing to strike just then.


def write_dataset(home: Path) -> None:
    write_sudoku(home / "datasets" / NAME, train=2000, held_out=200)
    (home / "datasets" / NAME / "coach.yaml").write_text(_SETTINGS)


class Pipeline:
    def __init__(self, ui: Deployment, chance: random.Random) -> None:
        self._ui, self._chance = ui, chance
        self._versions, self._timers = set[Path](), list[threading.Timer]()
        self.failures = set[str]()

    def faults(self, is_fleet: bool) -> dict[str, Fault]:
        faults: dict[str, Fault] = {
            "kill the container": self._kill_the_container,
            "kill the run's process": self._kill_the_run,
            "kill the daemon": lambda: self._kill("dagster._daemon"),
            "kill the webserver": lambda: self._kill("coach_pipeline.defs.server"),
            "kill the code server": lambda: self._kill("code-server"),
            "terminate": self._terminate,
            "fill the disk": self._fill_the_disk,
        }
        of_a_fleet: dict[str, Fault] = {
            "kill a worker": lambda: self._kill("--queue=gpu"),
            "kill PostgreSQL": lambda: self._kill("-D"),
            "kill Redis": lambda: self._kill("redis-server"),
        }
        return faults | (of_a_fleet if is_fleet else {})

    def strike(self, fault: Fault) -> None:
        """While a run is under way."""
        delay = self._chance.uniform(0, _MAX_DELAY_SECONDS)
        while True:
            if not self._unfinished():
                self._change_the_data()
            wait_until(lambda: self._run_processes() or not self._unfinished(), _END_SECONDS)
            time.sleep(delay)
            if self._run_processes() and fault():
                return self.check_models()
            delay /= 2

    def finish(self) -> None:
        """Every run must end, and an undisturbed one must then work."""
        wait_until(lambda: not self._unfinished(), _END_SECONDS)
        self._change_the_data()
        wait_until(lambda: not self._unfinished(), _END_SECONDS)
        for timer in self._timers:
            timer.join()
        self.check_models()
        self._note_left(self._containers())
        runs = self._ui.runs()
        causes = {run["id"]: self._cause(run["id"]) for run in runs if run["status"] == "FAILURE"}
        self.failures |= {f"Run {id_} failed with no cause." for id_ in causes if not causes[id_]}
        if (last := self._ui.runs(NAME)[-1]["status"]) != "SUCCESS":
            self.failures.add(f"The undisturbed run ended in {last}.")
        for cause, count in Counter(causes.values()).most_common():
            print(f"{count} x {cause}")
        print(f"Runs: {dict(Counter(run['status'] for run in runs))}")
        print(f"Versions that were trained: {len(self._versions)}")

    def check_models(self) -> None:
        home = self._ui.home
        self._versions |= set(home.glob(f"models/{NAME}/versions/[0-9]*"))
        finished = [path.parent for path in home.glob(f"runs/{NAME}/*/model.json")]
        for folder in (*self._versions, home / "models" / NAME / "current", *finished):
            try:
                Trm.load(folder).infer([0] * 16)
            except ModelError as error:
                self.failures.add(str(error))

    def _unfinished(self) -> list[dict[str, Any]]:
        return [
            run
            for run in self._ui.runs(NAME)
            if run["status"] not in FINISHED
            or (
                run["tags"].get("dagster/will_retry") == "true"
                and "dagster/auto_retry_run_id" not in run["tags"]
            )
        ]

    def _change_the_data(self) -> None:
        path, count = self._ui.home / "datasets" / NAME / "train.jsonl", len(self._ui.runs(NAME))
        lines = path.read_text().splitlines(keepends=True)
        random.Random(count).shuffle(lines)
        path.write_text("".join(lines))
        wait_until(lambda: len(self._ui.runs(NAME)) > count, _END_SECONDS)

    def _containers(self) -> set[str]:
        home = home_id(RunContext(".", cache_dir=self._ui.home / "cache"))
        return set(podman("ps", "-aq", f"--filter=label=coach.home={home}").stdout.split())

    def _note_left(self, containers: set[str]) -> None:
        self.failures |= {
            f"The container {id_} was left." for id_ in containers & self._containers()
        }

    def _must_end(self, containers: set[str]) -> None:
        self._timers.append(timer := threading.Timer(_GRACE_SECONDS, self._note_left, [containers]))
        timer.start()

    def _run_processes(self) -> list[psutil.Process]:
        found = []
        for claim in self._ui.home.glob("state/running/[!.]*"):
            with suppress(OSError, psutil.Error, ValueError):
                process = psutil.Process(int(claim.read_text().rpartition(" ")[2]))
                found += [process] * any(f.path == str(claim) for f in process.open_files())
        return found

    def _kill_the_container(self) -> bool:
        self._must_end(containers := self._containers())
        return bool(containers) and podman("kill", *containers).returncode == 0

    def _kill_the_run(self) -> bool:
        self._must_end(self._containers())
        for process in (processes := self._run_processes()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return bool(processes)

    def _kill(self, word: str) -> bool:
        """One of this deployment's own services, which lead their sessions, by its command."""
        found = []
        for process in psutil.Process(self._ui.process.pid).children(recursive=True):
            with suppress(psutil.Error, OSError, IndexError):
                words = process.cmdline()
                is_named = word in words or word == process.name()
                found += [process] * (is_named and os.getsid(process.pid) == process.pid)
        with suppress(psutil.NoSuchProcess, IndexError):
            found[self._chance.randrange(2) % max(len(found), 1)].kill()
            return True
        return False

    def _terminate(self) -> bool:
        started = [run["id"] for run in self._ui.runs(NAME) if run["status"] == "STARTED"]
        for run_id in started:
            self._must_end(self._containers())
            self._ui.terminate(run_id)
            wait_until(lambda: all(r["status"] != "CANCELING" for r in self._ui.runs()), 300)
        return bool(started)

    def _fill_the_disk(self) -> bool:
        filler = self._ui.home / "filler"
        deadline = time.monotonic() + self._chance.uniform(3, 10)
        with filler.open("wb", buffering=0) as file:
            while time.monotonic() < deadline:  # Again and again, as others free their space.
                try:
                    file.write(bytes(1 << 20))
                except OSError:
                    time.sleep(0.01)
        filler.unlink()
        return True

    def _cause(self, run_id: str) -> str:
        """What the run's page says went wrong. That it "was marked as failed" is no cause."""
        fields = "__typename ... on MessageEvent { message } "
        fields += "... on ExecutionStepFailureEvent { error { message causes { message } } }"
        wanted = f"... on EventConnection {{ events {{ {fields} }} }}"
        query = f'{{ logsForRun(runId: "{run_id}") {{ {wanted} }} }}'
        for event in self._ui.ask(query)["logsForRun"]["events"]:
            if error := event.get("error"):
                return " ".join([error, *error["causes"]][-1]["message"].split())[:200]
            text, kind = event.get("message") or "", event["__typename"]
            if kind == "EngineEvent" and ("Run execution process" in text or "Redis" in text):
                return text[:200]
            if kind == "RunFailureEvent" and "marked as failed" not in text:
                return text[:200]
        return ""
