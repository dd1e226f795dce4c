"""Has this checkout's station write a small log: python -m tests.stored.make_log NAME"""

import json
import shutil
import sys
import tarfile
from contextlib import closing
from pathlib import Path

from benchmarks.line import Server
from benchmarks.peers import free_port
from coach_runtime.station.simulated_plc import SimulatedPlc
from tests.stored import LINE, unpack
from tests.stored.make import HOME, anonymous

FRAMES = {"top": ["good/01", "spot/01"], "side": ["good/02", "good/03"]}
PARTS = [("good", 1), ("faulty", 1), ("unknown", 9)]


def make(name):
    home = unpack(LINE, HOME)
    log, port = home.inspections("line2"), free_port()
    for view, frames in FRAMES.items():
        (HOME / view).mkdir()
        for number, frame in enumerate(frames):
            shutil.copy(home.datasets / f"plates/test/{frame}.jpg", HOME / view / f"{number}.jpg")
    cameras = {view: f"replay:{view}" for view in FRAMES}
    settings = {"cameras": cameras, "jobs": {1: dict.fromkeys(FRAMES, "plates")}}
    (file := HOME / "line2.yaml").write_text(json.dumps(settings | {"modbus": {"port": port}}))
    with Server(log, "--station", file, COACH_HOME=str(HOME)), closing(SimulatedPlc(port)) as plc:
        plc.wait_until(lambda signals: signals.ready)
        for part_id, job in PARTS:
            plc.choose_job(job)
            plc.inspect(part_id, "L-1")
    (log / "messages").unlink()
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "x:xz", preset=9) as out:
        out.add(log, log.relative_to(HOME), filter=anonymous)


if __name__ == "__main__":
    if HOME.exists():
        sys.exit(f"{HOME} is in the way. Remove it.")
    try:
        make(sys.argv[1])
    finally:
        shutil.rmtree(HOME)
