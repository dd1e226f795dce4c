"""Has this checkout's server write a small log: python -m tests.stored.make_log NAME"""

import shutil
import sys
import tarfile
from pathlib import Path

from benchmarks.deployment import wait_until
from benchmarks.line import Server
from tests.stored import LINE, unpack
from tests.stored.make import HOME, anonymous

SENT = [("good", "good"), ("good", "good"), ("repeat", "good"), ("faulty", "spot")]


def make(name):
    home = unpack(LINE, HOME)
    log, plates, camera = home.inspections("plates"), home.datasets / "plates/test", HOME / "camera"
    shutil.rmtree(log)
    camera.mkdir()
    with Server(log, "plates", "--watch", camera, COACH_HOME=str(HOME)) as server:
        for part_id, kind in SENT:
            server.ask(f"/inspect?part_id={part_id}", (plates / kind / "01.jpg").read_bytes())
        shutil.copy(plates / "good/02.jpg", camera / "watched.jpg")
        wait_until(lambda: len(server.logged("id")) > len(SENT))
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
