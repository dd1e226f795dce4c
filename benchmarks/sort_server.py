"""A real `coach sort` on loopback, and the requests that its page makes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Self
from urllib.parse import parse_qs, urlencode, urlsplit

from benchmarks.deployment import wait_until
from benchmarks.line import Client


class SortServer:
    def __init__(self, home: Path, *arguments: object, **variables: str) -> None:
        self._environment = os.environ | {"COACH_HOME": str(home)} | variables
        self._command = [sys.executable, "-m", "coach_pipeline", "sort", "--port=0"]
        self._command += map(str, arguments)

    def __enter__(self) -> Self:
        self._output = TemporaryFile("a+")
        self.process = subprocess.Popen(self._command, env=self._environment, stderr=self._output)
        wait_until(lambda: "http://" in self.messages or self.process.poll() is not None, 120)
        address = re.search(r"http://\S+", self.messages)
        if not address:
            raise RuntimeError(self.messages)
        self.url = address[0]
        parts = urlsplit(self.url)
        self.port = int(parts.port or 0)
        self.dataset = parse_qs(parts.query).get("dataset", [""])[0]
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
        self._output.close()

    @property
    def messages(self) -> str:
        return os.pread(self._output.fileno(), 1 << 20, 0).decode()

    def ask(self, path: str, body: object = None, **parameters: object) -> Any:
        """GET, or with a body, POST. Raise RuntimeError if the server refuses."""
        query = urlencode({"dataset": self.dataset, "collection": "photos"} | parameters)
        content = None if body is None else json.dumps(body)
        client = Client(self.port)
        status, reply = client.ask(f"/{path}?{query}", content, content_type="application/json")
        if status != 200:
            raise RuntimeError(f"{status}: {reply}")
        return reply

    def whole_state(self, seconds: float = 600, **parameters: object) -> Any:
        """Wait until every photo has been looked at."""

        def has_ended() -> bool:
            state = self.ask("state", **parameters)
            return bool(state["is_whole"] or state["failure"])

        wait_until(has_ended, seconds)
        return self.ask("state", **parameters)

    def answer(self, photos: list[Any], kind: str | None, **more: object) -> Any:
        seen = {photo["sha256"]: photo["revision"] for photo in photos}
        collection = more.pop("collection", "photos")
        return self.ask("answers", {"seen": seen, "kind": kind, **more}, collection=collection)
