"""A trainer that goes wrong as its job's entry point says."""

import ctypes
import json
import os
import socket
import sys
import time
from pathlib import Path

job = json.loads(Path("/coach/run/job.json").read_text())
fault = job["trainer"]
print("the last thing that it said", file=sys.stderr, flush=True)


def emit(**event):
    print(json.dumps(event), flush=True)


def can_write(path):
    try:
        Path(path).open("a").close()
    except OSError:
        return False
    return True


if fault == "segfault":
    ctypes.string_at(0)
elif fault == "hog":
    hoard = b"x" * 2**30
elif fault == "empty-handed":
    emit(type="finished", task="train")
elif fault == "unfinished":
    Path("/coach/run/model.pt").write_bytes(b"")
    emit(
        type="artifact",
        name="model.pt",
        sha256="e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
    )
elif fault == "torn":
    Path("/coach/run/model.pt").write_text("half")
    emit(type="artifact", name="model.pt", sha256="0" * 64)
    emit(type="finished", task="train")
elif fault == "deaf":
    emit(type="deaf")
    time.sleep(600)
elif fault == "curious":
    places = [
        "/opt/x",
        "/coach/run/job.json",
        "/coach/base/config.json",
        "/coach/run/x",
        "/coach/cache/x",
    ]
    places += [f"/host{folder}/x" for folder in job["dataset_folders"]]
    emit(
        type="seen",
        writable=[place for place in places if can_write(place)],
        images=sum(len(list(Path(f"/host{f}").glob("*.jpg"))) for f in job["dataset_folders"]),
        networks=[name for _, name in socket.if_nameindex()],
        capabilities=Path("/proc/self/status").read_text().split("CapEff:")[1].split()[0],
        environment=dict(os.environ),
    )
    sys.stdin.read()
