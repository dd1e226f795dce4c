"""A real `coach serve` on loopback, and a client that keeps its connection."""

import io
import json
import os
import re
import sqlite3
import subprocess
import sys
from collections.abc import Sequence
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from benchmarks.deployment import wait_until

_SERVE = (sys.executable, "-m", "coach_pipeline", "serve")


class Client:
    def __init__(self, port: int) -> None:
        self._connection = HTTPConnection("127.0.0.1", port, timeout=120)

    def ask(self, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        self._connection.request("GET" if body is None else "POST", path, body, named)
        response = self._connection.getresponse()
        content = response.read()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(content) if is_json else content


class Server:
    def __init__(
        self, folder: Path, *arguments: object, command: Sequence[object] = _SERVE, **variables: str
    ) -> None:
        """Its log and its messages go into `folder`, unless the arguments name another log."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._environment = os.environ | variables
        self._command = [*map(str, [*command, "--port=0", f"--log={folder}", *arguments])]

    def __enter__(self) -> Self:
        with (self.folder / "messages").open("w") as out:
            self.process = subprocess.Popen(
                self._command, env=self._environment, stdout=subprocess.DEVNULL, stderr=out
            )
        wait_until(lambda: "Serving" in self.messages or self.process.poll() is not None, 120)
        address = re.search(r"http://[\d.]+:(\d+)", self.messages)
        if not address:
            raise RuntimeError(self.messages)
        self.url = address[0]
        self.port = int(address[1])
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait(60)

    @property
    def messages(self) -> str:
        return (self.folder / "messages").read_text()

    def ask(self, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        return Client(self.port).ask(path, body, **headers)

    def logged(self, columns: str) -> list[tuple[Any, ...]]:
        return read_parts(self.folder, columns)


def read_parts(log: Path, columns: str) -> list[tuple[Any, ...]]:
    with closing(sqlite3.connect(log / "log.sqlite")) as database:
        return database.execute(f"SELECT {columns} FROM parts ORDER BY id").fetchall()


def distinct_frame(content: bytes, number: int) -> bytes:
    """Return that image as a PNG, with the number in the lowest bits of its first pixels.

    The server takes the same pixels under another id for a frozen camera.
    """
    pixels = np.array(Image.open(io.BytesIO(content)).convert("RGB"))
    bits = (number >> np.arange(24) & 1).astype(np.uint8)
    pixels.flat[:24] = pixels.flat[:24] & 0xFE | bits
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()
