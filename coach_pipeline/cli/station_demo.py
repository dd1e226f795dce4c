"""`coach demo --station`: a station with a replayed camera, driven by a simulated PLC."""

import json
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from coach_pipeline.contract.labels import LabelledImages
from coach_pipeline.stages.project import Project
from coach_runtime import files
from coach_runtime.console import say
from coach_runtime.errors import SetupError
from coach_runtime.sampling import spread
from coach_runtime.station.simulated_plc import FAILURES, Result, SimulatedPlc

_PARTS = 12
_START_SECONDS = 120
_FILE = """\
# For `coach serve --station`. docs/station.md says how to put a real camera and PLC in.
name: demo-station
deadline_ms: 2000
cameras:
  top: {{source: "replay:camera"}}
jobs:
  1: {{top: {model}}}
modbus: {{port: {port}}}
"""


def run_station(project: Project) -> tuple[dict[str, Any], str]:
    """Show some of the dataset's held-out images to the station. Return what the PLC was told."""
    folder = project.home.folder / "demo-station"
    names = _fill_camera(project, folder / "camera")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    file = folder / "station.yaml"
    file.write_text(_FILE.format(model=json.dumps(project.name), port=port), "utf-8")

    say(f"\nStarting the station of {file}.")
    serve = [sys.executable, "-m", "coach_pipeline", "serve", "--station", str(file), "--port=0"]
    with subprocess.Popen(serve, stdout=sys.stderr) as station:
        try:
            with closing(_connect(port, station)) as plc:
                results = {name: _inspect(plc, name) for name in names}
        except FAILURES as error:
            raise SetupError(
                f"The station stopped answering ({error}). See its messages."
            ) from None
        finally:
            station.terminate()
    parts = [{"part_id": name, **result._asdict()} for name, result in results.items()]
    lines = [
        f"\nThe PLC was told of {len(parts)} parts. Next:",
        f"  coach trace {names[0]}",
        f"  coach doctor --station {shlex.quote(str(file))}",
        f"  coach serve --station {shlex.quote(str(file))}",
    ]
    return {"file": file, "parts": parts}, "\n".join(lines)


def _fill_camera(project: Project, folder: Path) -> list[str]:
    """Copy the images, and return the parts' ids."""
    valid = LabelledImages.read(project.registry.current / files.DATASET).splits["valid"]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    names = []
    for number, sample in enumerate(spread(valid.samples, _PARTS), start=1):
        names.append(f"demo-{number:02}")
        (folder / f"{names[-1]}{Path(sample.path).suffix}").write_bytes(sample.read())
    return names


def _connect(port: int, station: "subprocess.Popen[bytes]") -> SimulatedPlc:
    end = time.monotonic() + _START_SECONDS
    while station.poll() is None and time.monotonic() < end:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                plc = SimulatedPlc(port)
                plc.wait_until(lambda signals: signals.ready)
                return plc
        time.sleep(0.1)
    raise SetupError("The station did not start. See its messages.")


def _inspect(plc: SimulatedPlc, part_id: str) -> Result:
    result = plc.inspect(part_id, lot="demo")
    signal = {"ok": "OK", "nok": "NOK", "error": "NOK and Error"}[result.verdict]
    say(f"  Trigger for {part_id}: {signal} after {result.milliseconds:.0f} ms. Acknowledged.")
    return result
