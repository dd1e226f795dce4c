"""Finishing: closes a dataset's open label sets, and sees that its usual run starts."""

import json
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from coach_pipeline.labelling import answers
from coach_pipeline.sorting.workspace import Workspace
from coach_pipeline.triggers.watch import Watcher, trains_itself, watched_names
from coach_runtime import files
from coach_runtime.errors import InputError

_STOP_SECONDS = 45  # For a checkpoint.


def describe_plan(workspace: Workspace) -> str:
    """Say which model the answers so far would train."""
    project = workspace.project
    choice = project.choose_model(project.registry.live_manifest())
    return choice.note or f"The model is {choice.recipe.name}."


class Finishing:
    """One dataset's. `state` is what the page shows of the last run that it started."""

    def __init__(self) -> None:
        self.state: dict[str, Any] | None = None
        self.report: Path | None = None
        self._processes: list[subprocess.Popen[bytes]] = []

    def finish(self, workspace: Workspace) -> None:
        home = workspace.home
        name = workspace.name
        if not workspace.store.in_use():
            raise InputError("No photo has an answer yet, so there is nothing to train on.")
        answers.finish(workspace.store)
        self.report = None
        source = os.fspath(home.source(name))
        command = f"coach train {shlex.quote(source)}"
        if not trains_itself(home, name):
            text = "The answers are saved, and `auto_train` is off. To train, run:"
            self.state = {"text": text, "command": command}
        elif Watcher(home).is_alive and name in watched_names(home):
            text = "The answers are saved, and Dagster will start the run. If it is stopped, run:"
            self.state = {"text": text, "command": command}
        else:
            self.state = {"text": "Training. The terminal shows how far it is.", "is_running": True}
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "coach_pipeline", "train", "--json", source],
                env=os.environ | {"COACH_HOME": str(home.folder)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
            )
            self._processes.append(process)
            threading.Thread(target=self._follow, args=[process, name], daemon=True).start()

    def close(self) -> None:
        """Stop the runs. Each goes on from its checkpoint at the next `coach train`."""
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.wait(_STOP_SECONDS)

    def _follow(self, process: subprocess.Popen[bytes], name: str) -> None:
        output, _ = process.communicate()
        if process is not self._processes[-1]:
            return
        result = json.loads(output or '{"error": "It was stopped."}')
        if "error" in result:
            self.state = {"text": f"The run has failed. {result['error']}", "verdict": "error"}
            return
        self.report = Path(result["run_dir"]) / files.REPORT
        rates = {rate: result[rate] for rate in ("escapes", "false_rejects")}
        if result["promoted"]:
            command = f"coach serve {shlex.quote(name)}"
            state = {"text": f"The model is live. {result['gate']}", "command": command}
        else:
            state = {"text": f"The model is not live. {' '.join(result['reasons'])}"}
        self.state = state | {"rates": rates, "verdict": "ok" if result["promoted"] else "nok"}
