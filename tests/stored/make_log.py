"""Has this checkout's station write a small log: python -m tests.stored.make_log NAME"""

import json
import shutil
import sys
import tarfile
from contextlib import closing
from pathlib import Path

from benchmarks.deployment import wait_until
from benchmarks.line import Server
from benchmarks.peers import free_port
from coach_runtime.station.log.history import shadow_totals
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
    for kind in ("good", "spot"):
        (HOME / "golden" / kind).mkdir(parents=True)
        shutil.copy(home.datasets / f"plates/test/{kind}/01.jpg", HOME / "golden" / kind)
    top = {"model": "plates", "golden": "golden", "shadow": "sorted"}
    settings = {"cameras": cameras, "jobs": {1: {"top": top, "side": "plates"}}}
    (file := HOME / "line2.yaml").write_text(json.dumps(settings | {"modbus": {"port": port}}))
    server = Server(log, "--station", file, COACH_HOME=str(HOME))
    with server, closing(SimulatedPlc(port)) as plc:
        plc.wait_until(lambda signals: signals.ready)
        for part_id, job in PARTS:
            plc.choose_job(job)
            plc.inspect(part_id, "L-1")
        wait_until(lambda: server.ask("/health")[1]["alarms"] and shadow_totals(log))
        plc.choose_job(1)
        server.ask("/check", b"")
        for _ in range(2):
            plc.inspect("sample")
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
