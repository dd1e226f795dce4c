"""`coach ui`."""

import socket
from contextlib import ExitStack
from typing import TYPE_CHECKING

import click

from coach_pipeline.locks import holding, is_held
from coach_runtime.console import Command, say, stop_on_signals
from coach_runtime.errors import SetupError

if TYPE_CHECKING:
    from coach_pipeline.home.layout import Home

port_option = click.option("--port", type=click.IntRange(1, 65535), default=3000, show_default=True)


@click.command(cls=Command)
@port_option
@click.option("--host", default="127.0.0.1", show_default=True, help="The UI has no log-in.")
def ui(port: int, host: str) -> None:
    """Start Dagster's UI and daemon, which train whatever is dropped into the home's datasets/."""
    from coach_pipeline.defs.fleet.membership import announce
    from coach_pipeline.defs.fleet.services import reach_services, serving
    from coach_pipeline.home.layout import Home

    home = Home()
    require_free(home, host, port)
    services = reach_services(home)

    from coach_pipeline.defs.instance import open_instance
    from coach_pipeline.defs.server import serve

    say(home.create())
    with holding(home.folder / "state" / "ui.lock"), ExitStack() as fleet:
        open_instance(home).dispose()
        if services:
            fleet.enter_context(serving(home))
            announce(home, services)
        say(f"Drop datasets into {home.datasets}. The UI will be at http://{host}:{port}")
        stop_on_signals()
        serve(home, host, port)


def require_free(home: "Home", host: str, port: int) -> None:
    if is_held(home.folder / "state" / "ui.lock"):
        raise SetupError(f"`coach ui` is already running on {home.folder}. Use that one.")
    try:
        family = socket.getaddrinfo(host, port)[0][0]
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise SetupError(
            f"Cannot serve on {host}:{port}: {error.strerror}. Try another --port."
        ) from error
