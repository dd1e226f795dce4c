"""The end of `coach demo`: the new model, served, judges a faulty part and a good one."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from os import getenv
from typing import Any

from coach_pipeline.contract.labels import LabelledImages, Sample, SortedImages
from coach_pipeline.stages.project import Project
from coach_pipeline.tasks.inspection.task import InspectionTask
from coach_runtime import files
from coach_runtime.console import say
from coach_runtime.errors import SetupError

_ANSWER_SECONDS = 600  # SAM 3 takes minutes on a CPU.


def serve_parts(project: Project) -> tuple[list[dict[str, Any]], str]:
    """Start the server, and post held-out images to it. Return its answers, and them in words."""
    serve = ["serve", "--port=0", "--", project.name]
    say(f"\nServing {project.name}, to try it over HTTP.")
    command = [sys.executable, "-m", "coach_pipeline", *serve]
    with subprocess.Popen(command, stdout=sys.stderr, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = _wait_for_port(server)
            answers = [_inspect(port, sample) for sample in _choose_parts(project)]
        finally:
            server.terminate()
            server.communicate()
    lines = [f"Serve     coach serve {shlex.quote(project.name)}"]
    lines += [f"Verdict   {one['verdict']} for {one['file']}. {one['reason']}" for one in answers]
    return answers, "\n".join(lines)


def _choose_parts(project: Project) -> list[Sample]:
    """Return the first good and the first faulty part of valid, as far as it has them."""
    path = project.registry.current / files.DATASET
    if isinstance(project.recipe.task, InspectionTask):
        split = SortedImages.read(path).splits["valid"]
        by_kind = {split.is_faulty(sample): sample for sample in split.samples[::-1]}
    else:
        samples = LabelledImages.read(path).splits["valid"].samples
        by_kind = {bool(sample.annotations): sample for sample in samples[::-1]}
    return [by_kind[is_faulty] for is_faulty in sorted(by_kind)]


def _wait_for_port(server: "subprocess.Popen[str]") -> int:
    for line in server.stderr or ():
        if address := re.search(r"Serving .*http://[\d.]+:(\d+)", line):
            return int(address[1])
        say(line.rstrip())
    raise SetupError("The server did not start. See its messages.")


def _inspect(port: int, sample: Sample) -> dict[str, Any]:
    token = getenv("COACH_TOKEN")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    with closing(HTTPConnection("127.0.0.1", port, timeout=_ANSWER_SECONDS)) as connection:
        connection.request("POST", "/inspect?by_hand=true", sample.read(), headers)
        answer: dict[str, Any] = json.load(connection.getresponse())
    return answer | {"file": sample.file_name}
