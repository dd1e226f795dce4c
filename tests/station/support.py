"""What the server's tests share."""

import io
import os
import re
import signal
import time
from contextlib import contextmanager

from PIL import Image


def saved(image, kind="PNG", **options):
    if isinstance(image, bytes):
        image = Image.open(io.BytesIO(image))
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def soon(condition, seconds=60):
    """As `wait_until`, but it looks far more often, as these tests wait many times."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen."
        time.sleep(0.02)
    return result


def health(server):
    return server.ask("/health")[1]


def metric(server, name):
    text = server.ask("/metrics")[1].decode()
    return float(re.search(rf"^{re.escape(name)} (.*)", text, re.MULTILINE)[1])


@contextmanager
def paused(server):
    """All that happens meanwhile is too quick for it."""
    server.process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)
