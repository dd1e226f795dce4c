"""`coach sort`."""

import os
import socket
import sys
import webbrowser
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from coach_runtime.console import Command, say, stop_on_signals
from coach_runtime.errors import InputError
from coach_runtime.station.command import allow_host_option

if TYPE_CHECKING:
    from coach_pipeline.contract.events import Event
    from coach_pipeline.home.layout import Home


@click.command(cls=Command)
@click.argument("words", metavar="[DIR_OR_DATASET]", required=False)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other needs COACH_TOKEN.")
@click.option("--port", type=click.IntRange(0, 65535), help="Default: 8100, or else a free one.")
@allow_host_option
@click.option("--browser/--no-browser", default=True, help="Open the page. Default: on a desktop.")
@click.option("--socket-fd", type=int, hidden=True, help="From `coach ui`, which has the port.")
def sort(
    words: str | None,
    host: str,
    port: int | None,
    public_hosts: tuple[str, ...],
    browser: bool,
    socket_fd: int | None,
) -> None:
    """Sort photos, outline defects, and correct review batches and marks, on a local page.

    With no folder or dataset, it offers all of the home's datasets.
    """
    from coach_pipeline.home.layout import Home
    from coach_pipeline.labelling.links import bind_page, page_url, url_of
    from coach_pipeline.sorting.routes import make_app
    from coach_pipeline.sorting.service import Service
    from coach_runtime.station.http_api import make_server

    home = Home()
    token = os.getenv("COACH_TOKEN")
    # First, so that a mistake shows at once.
    listener = socket.socket(fileno=socket_fd) if socket_fd else bind_page(host, port, token)
    with listener:
        only = dict([_find(home, words)]) if words else None
        say(home.create())
        stop_on_signals()
        with closing(Service(home, _show, only)) as service, suppress(KeyboardInterrupt):
            name = next(iter(only or ()), None)
            if name:
                service.begin(name)
            url = page_url(name, base=url_of(host, listener))
            say(f"Sort photos at {url}\nEach answer is saved at once.")
            if browser and _has_desktop():
                webbrowser.open(url)
            make_server(make_app(service, token, public_hosts)).run([listener])


def _has_desktop() -> bool:
    """Without one, Python would start a text browser in this terminal."""
    return sys.stderr.isatty() and any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


def _find(home: "Home", words: str) -> tuple[str, Path]:
    """Return a dataset's name and folder. A folder joins the home only with its first answer."""
    path = Path(words)
    if not path.exists():
        if words not in home.dataset_names():
            raise InputError(f"{words} is neither a folder nor a dataset. Give the photos' folder.")
        return words, home.dataset(words)
    name = home.linked_as(path) or home.name_for(path)
    if path.is_dir():
        return name, path.absolute()
    say(home.create())
    return name, home.dataset(home.link(path))


def _show(event: "Event") -> None:
    if event.type in ("notice", "warning"):
        say(getattr(event, "message", None))
