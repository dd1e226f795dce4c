"""Where the page of `coach sort` is."""

import os
import socket
from contextlib import suppress
from urllib.parse import urlencode

from coach_runtime.errors import SetupError

PORT = 8100
URL_VARIABLE = "COACH_SORT_URL"  # `coach ui` sets it to the page that it serves, unless it is set.
BATCH = "batch-"  # With a number, the page's name for a review batch. With none, for the latest.


def page_url(dataset: str | None, collection: str = "", base: str | None = None) -> str:
    base = base or os.getenv(URL_VARIABLE) or f"http://127.0.0.1:{PORT}"
    query = urlencode({k: v for k, v in (("dataset", dataset), ("collection", collection)) if v})
    return f"{base.rstrip('/')}/{f'?{query}' if query else ''}"


def bind_page(host: str, port: int | None, token: str | None) -> socket.socket:
    """Take the port. With none named, take the usual one if it is free, or else any."""
    from coach_runtime.station.access import bind  # It loads FastAPI, which no asset needs.

    def listen(port: int) -> socket.socket:
        listener = bind(host, port, token)
        listener.listen()  # Until then, another server could bind it too.
        return listener

    if port is None:
        with suppress(SetupError, OSError):
            return listen(PORT)
    return listen(port or 0)


def url_of(host: str, listener: socket.socket) -> str:
    name = socket.gethostname() if host in ("0.0.0.0", "::") else host
    name = f"[{name}]" if ":" in name else name
    return f"http://{name}:{listener.getsockname()[1]}"
