"""For starting servers."""

import ctypes
import signal
import socket
from contextlib import suppress

_PR_SET_PDEATHSIG = 1


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def end_with_parent() -> None:
    """For `preexec_fn`."""
    with suppress(AttributeError):  # Only Linux has this.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
