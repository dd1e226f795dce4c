"""Runs Dagster as it is meant to be deployed: a code server, a daemon and a webserver."""

import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from coach_pipeline.defs.claims import any_alive
from coach_pipeline.defs.instance import dagster_home
from coach_pipeline.defs.supervisor import Service, Supervisor
from coach_pipeline.home.layout import Home
from coach_runtime.errors import SetupError

_LOCATION = "coach_pipeline.definitions"  # Dagster keeps the sensors' state under this name.


def serve(home: Home, host: str, port: int, say: Callable[[str], None]) -> None:
    """Until KeyboardInterrupt. Runs are the code server's children, and outlive a restart of it."""
    folder = dagster_home(home)
    variables = {"COACH_HOME": str(home.folder), "DAGSTER_HOME": str(folder)}
    # Elsewhere, Dagster would warn of a clone's dagster.yaml.
    options = {"cwd": folder, "env": os.environ | variables}
    python, quiet = [sys.executable, "-P", "-m"], "--log-level=warning"
    # Only this user can reach a socket in there.
    with TemporaryDirectory(prefix="coach-") as private, Supervisor() as supervisor:
        address, workspace = Path(private, "code"), Path(private, "workspace.yaml")
        server = {"socket": str(address), "location_name": _LOCATION}
        workspace.write_text(json.dumps({"load_from": [{"grpc_server": server}]}))
        code = [*python, "dagster", "code-server", "start", f"--socket={address}", quiet]
        code += [f"--module-name={_LOCATION}", f"--location-name={_LOCATION}"]
        daemon = [*python, "dagster._daemon", "run", f"--workspace={workspace}", quiet]
        web = [*python, "coach_pipeline.defs.webserver", f"--workspace={workspace}"]
        web += [f"--host={host}", f"--port={port}", "--dagster-log-level=warning", quiet]
        with suppress(KeyboardInterrupt):
            # As Ctrl-C would, so that each run saves a checkpoint.
            is_at_work = partial(any_alive, home)
            supervisor.start(
                Service("Dagster's code server", code, signal.SIGINT, options, None, is_at_work)
            )
            supervisor.wait_until(partial(_require_listening, address))
            supervisor.start(Service("Dagster's webserver", web, options=options))
            supervisor.start(Service("Dagster's daemon", daemon, signal.SIGINT, options))
            supervisor.keep_running(say)
        say("Stopping. A run that is cut short goes on at the next start.")


def _require_listening(address: Path) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(address)):
            raise SetupError("Dagster's code server did not start. Run `coach doctor`.")
