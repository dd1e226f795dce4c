"""Runs the server, and the threads beside it."""

import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import uvicorn

from coach_runtime.errors import SettingsError, SetupError
from coach_runtime.station.access import is_loopback
from coach_runtime.station.app import make_app
from coach_runtime.station.station import Station

_SHUTDOWN_SECONDS = 10
_KEEP_ALIVE_SECONDS = 300  # A line's client is often idle for longer than uvicorn's 5.

Chore = Callable[[threading.Event], None]  # It runs until the event is set.


def reserve(host: str, port: int, token: str | None) -> socket.socket:
    """Before the model is loaded, so that a mistake shows at once. It does not listen yet."""
    if not (token or is_loopback(host)):
        raise SettingsError(
            f"Other machines can reach {host}, so it needs a token. Set COACH_TOKEN to a long "
            "random text, which callers send as `Authorization: Bearer TOKEN`."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # With the protocol named, asyncio turns off Nagle's algorithm, which costs 40 ms a request.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise SetupError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port."
        ) from error
    return listener


def run(
    station: Station,
    listener: socket.socket,
    token: str | None,
    chores: Sequence[Chore],
    on_ready: Callable[[], None],
) -> None:
    """Until SIGINT or SIGTERM. Requests that have begun are answered."""
    config = uvicorn.Config(
        make_app(station, token),
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server, stop = uvicorn.Server(config), threading.Event()

    def do(chore: Chore) -> None:
        try:
            chore(stop)
        finally:  # A server that no longer watches must not look well.
            server.should_exit = True

    with ThreadPoolExecutor(len(chores)) as pool:
        running = [pool.submit(do, chore) for chore in chores]
        try:
            with suppress(KeyboardInterrupt):
                listener.listen()
                on_ready()
                server.run([listener])
        finally:
            stop.set()
    station.workers.shutdown()
    station.log.close()
    for chore in running:
        chore.result()
