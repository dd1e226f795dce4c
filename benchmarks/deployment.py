"""A real `coach ui` or `coach fleet` on loopback, driven as its own pages drive it."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from coach_pipeline.defs.processes import free_port

T = TypeVar("T")

FINISHED = ("SUCCESS", "FAILURE", "CANCELED")
_BIN = Path(sys.executable).parent
_LOCATION = 'repositoryLocationName: "coach_pipeline.definitions" repositoryName: "__repository__"'


def wait_until(condition: Callable[[], T | None], seconds: float = 60) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"It did not happen in {seconds:g} seconds.")
        time.sleep(0.3)
    return result


class Deployment:
    def __init__(self, home: Path, log: Path, *arguments: str, bin: Path = _BIN) -> None:
        self._command = [str(bin / "coach"), *(arguments or ["ui"])]
        self.home, self._log, self._port = home, log, free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def __enter__(self) -> Self:
        # With SIGINT ignored, as in a shell's background job.
        command = ["sh", "-c", 'trap "" INT; exec "$0" "$@"']
        command += [*self._command, f"--port={self._port}"]
        environment = os.environ | {"COACH_HOME": str(self.home), "DAGSTER_HOME": ""}
        with self._log.open("a") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    def ask(self, query: str) -> dict[str, Any]:
        """Waits for a server that is starting."""
        body, kind = json.dumps({"query": query}).encode(), {"Content-Type": "application/json"}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def answer() -> Any:
            if self.process.poll() is not None:
                raise RuntimeError(f"coach has stopped:\n{self._log.read_text()[-2000:]}")
            request = urllib.request.Request(f"{self.url}/graphql", body, kind)
            with suppress(OSError), direct.open(request, timeout=60) as response:
                return json.load(response).get("data")
            return None

        return dict(wait_until(answer, 180))

    def runs(self, name: str | None = None) -> list[dict[str, Any]]:
        """The oldest first."""
        fields = "id status tags { key value }"
        found = self.ask(f"{{ runsOrError {{ ... on Runs {{ results {{ {fields} }} }} }} }}")
        runs = [
            run | {"tags": {tag["key"]: tag["value"] for tag in run["tags"]}}
            for run in reversed(found["runsOrError"].get("results", []))
        ]
        return [run for run in runs if name in (None, run["tags"].get("dagster/partition"))]

    def ticks(self, name: str, since: float = 0) -> list[dict[str, Any]]:
        """A sensor's or a schedule's finished ticks, the newest first."""
        fields = "ticks(limit: 30) { status skipReason timestamp runIds }"
        found = self.ask(
            f'{{ instigationStateOrError(instigationSelector: {{ {_LOCATION} name: "{name}" }}) '
            f"{{ ... on InstigationState {{ {fields} }} }} }}"
        )
        ticks = found["instigationStateOrError"].get("ticks", [])
        return [t for t in ticks if t["status"] != "STARTED" and t["timestamp"] > since]

    def terminate(self, run_id: str) -> None:
        self.ask(f'mutation {{ terminateRun(runId: "{run_id}") {{ __typename }} }}')
