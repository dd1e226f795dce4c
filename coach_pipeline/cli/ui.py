"""`coach ui`, `coach fleet` and `coach worker`: the commands that keep running."""

import socket
from collections.abc import Sequence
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
        say(f"Every dataset's state is at http://{host}:{port}/assets/status")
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


@click.command(cls=Command)
@click.option(
    "--queue",
    "wanted",
    type=click.Choice(["gpu", "cpu"]),
    multiple=True,
    required=True,
    help="gpu takes the steps that run a model, and cpu the rest. Give it twice for both.",
)
@click.option("--gpu", "gpus", type=click.IntRange(0), multiple=True, help="Default: every GPU.")
@click.option(
    "--slots",
    type=click.IntRange(1, 256),
    help="Steps at once. Default: one for each GPU, or one with none; two for the cpu queue.",
)
@click.option("--name", help="As the UI shows it. Default: the queue's.")
def worker(wanted: Sequence[str], gpus: Sequence[int], slots: int | None, name: str | None) -> None:
    """Take the fleet's steps on this machine. Each gets a GPU of its own."""
    from coach_pipeline.defs.fleet.membership import join
    from coach_pipeline.home.layout import Home

    name = f"{name or '-'.join(wanted)}@{socket.gethostname()}"
    services, places = join(Home(), name, wanted, gpus, slots)

    from coach_pipeline.definitions import defs
    from coach_pipeline.defs.fleet.worker import work

    defs.get_repository_def()  # Once, here, and not in each step's process.
    work(services, name, wanted, places)


@click.command(cls=Command)
@port_option
@click.option("--workers", type=click.IntRange(1, 64), default=2, show_default=True)
def fleet(port: int, workers: int) -> None:
    """Start PostgreSQL, Redis, the UI and workers on this machine, on loopback."""
    from coach_pipeline.cli.progress import display
    from coach_pipeline.defs.fleet.local import run_fleet
    from coach_pipeline.defs.fleet.membership import whole_gpus
    from coach_pipeline.defs.fleet.services import require_extra
    from coach_pipeline.home.layout import Home
    from coach_pipeline.home.settings import merge_settings
    from coach_pipeline.training import images, runners
    from coach_runtime.models.devices import choose_device

    home = Home()
    require_extra()
    require_free(home, "127.0.0.1", port)
    say(home.create())
    settings = merge_settings([home.layer()])
    device = choose_device(settings.device)
    if runners.uses_podman(settings):
        with display() as show:
            images.ensure(home.recipe(None), device.kind, settings.image, show)
    stop_on_signals()
    run_fleet(home, port, workers, whole_gpus(device))
