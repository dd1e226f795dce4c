"""`coach ui`."""

import os
import socket
import sys

import click

from coach_pipeline.cli.common import Command, say, stop_on_signals
from coach_pipeline.contract.errors import SetupError


@click.command(cls=Command)
@click.option("--port", type=click.IntRange(1, 65535), default=3000, show_default=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="The UI has no log-in.")
def ui(port: int, host: str) -> None:
    """Start Dagster's UI and daemon on this home."""
    from coach_pipeline.defs.instance import dagster_home, open_instance
    from coach_pipeline.home.layout import Home

    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
    except OSError as error:
        raise SetupError(
            f"Cannot serve on {host}:{port}: {error.strerror}. Try another --port."
        ) from error
    home = Home()
    say(home.create())
    open_instance(home).dispose()
    say(f"Datasets go in {home.datasets}. The UI will be at http://{host}:{port}")
    environment = os.environ | {
        "COACH_HOME": str(home.folder),
        "DAGSTER_HOME": str(dagster_home(home)),
    }
    # Dagster's advice to use `dg dev` is not for coach's users.
    command = [sys.executable, "-Wignore:Function `dev_command` is superseded"]
    command += ["-m", "dagster", "dev", "-m", "coach_pipeline.definitions"]
    stop_on_signals()
    os.execve(sys.executable, [*command, "--host", host, "--port", str(port)], environment)
