"""Keeps Dagster's webserver and daemon running."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from coach_pipeline.automation.claims import any_alive
from coach_pipeline.contract.errors import SetupError
from coach_pipeline.defs.instance import dagster_home
from coach_pipeline.deployment.processes import end_with_parent
from coach_pipeline.home.layout import Home

_HEALTHY_SECONDS, _STOP_SECONDS = 10, 45


def serve(home: Home, host: str, port: int, say: Callable[[str], None]) -> None:
    """Until KeyboardInterrupt. `dagster dev` ends when either of its parts dies: start it again."""
    environment = {"COACH_HOME": str(home.folder), "DAGSTER_HOME": str(dagster_home(home))}
    # Dagster's advice to use `dg dev` is not for coach's users.
    command = [sys.executable, "-Wignore:Function `dev_command` is superseded", "-m", "dagster"]
    command += ["dev", "-m", "coach_pipeline.definitions", "--log-level=warning"]
    command += ["--code-server-log-level=warning", f"--host={host}", f"--port={port}"]
    has_worked, earlier = False, set[int]()
    while True:
        began = time.monotonic()
        server = subprocess.Popen(
            command,
            cwd=environment["DAGSTER_HOME"],  # Or it would warn of a clone's dagster.yaml.
            env=os.environ | environment,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
        try:
            if _wait(server, earlier, home) < 0:  # Killed, so it has not stopped its parts.
                _interrupt(server, {server.pid})
            earlier.add(server.pid)
        except KeyboardInterrupt:
            say("Stopping. A run that is cut short goes on at the next start.")
            _interrupt(server, {server.pid, *earlier})
            return
        has_worked = has_worked or time.monotonic() - began > _HEALTHY_SECONDS
        if server.returncode > 0 and not has_worked:
            raise SetupError(f"Dagster did not start. Check {dagster_home(home) / 'dagster.yaml'}.")
        say("Dagster stopped. Starting it again.")


def _signal(groups: set[int], number: int) -> None:
    """Forgets the groups that have ended."""
    for group in list(groups):
        try:
            os.killpg(group, number)
        except ProcessLookupError:
            groups.remove(group)


def _wait(server: subprocess.Popen[bytes], earlier: set[int], home: Home) -> int:
    """An earlier server's runs may finish. Then whatever else is left of it goes."""
    while server.poll() is None:
        time.sleep(1)
        if earlier:
            _signal(earlier, 0 if any_alive(home) else signal.SIGKILL)
    return server.returncode


def _interrupt(server: subprocess.Popen[bytes], groups: set[int]) -> None:
    """As Ctrl-C would: every part and every run, each of which saves a checkpoint."""
    deadline = time.monotonic() + _STOP_SECONDS
    _signal(groups, signal.SIGINT)
    while groups and time.monotonic() < deadline:
        time.sleep(0.2)
        server.poll()
        _signal(groups, 0)
    _signal(groups, signal.SIGKILL)
