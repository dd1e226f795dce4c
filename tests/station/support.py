"""What the server's tests share."""

import io
import json
import os
import re
import signal
import sys
import time
from contextlib import contextmanager

from PIL import Image

from benchmarks.line import Server
from benchmarks.peers import free_port
from coach_runtime.station.simulated_plc import SimulatedPlc
from tests.support.helpers import run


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


class Cell:
    """A real station of the stored plates, whose camera replays good and faulty ones in turn."""

    def __init__(self, folder, plates, *options, views=("top",), command=None, **settings):
        self.folder, self.port = folder, free_port()
        for view in views:
            (folder / view).mkdir()
            for number in range(4):  # The first view has the faults.
                is_faulty = number % 2 and view == views[0]
                frame = plates.faulty() if is_faulty else plates.good()
                (folder / view / f"{number}.png").write_bytes(frame)
        own = {
            "name": "line2",
            "deadline_ms": 20_000,
            "cameras": {view: {"source": f"replay:{view}"} for view in views},
            "jobs": {1: dict.fromkeys(views, str(plates.model))},
            "modbus": {"port": self.port},
        }
        self.file = folder / "station.yaml"
        self.file.write_text(json.dumps(own | settings, indent=1))
        command = command or [sys.executable, "-m", "benchmarks.faulty_station", folder]
        self.server = Server(folder / "log", "--station", self.file, *options, command=command)
        self.plc = SimulatedPlc(self.port)

    def __enter__(self):
        self.server.__enter__()
        self.plc.wait_until(lambda signals: signals.ready)
        return self

    def __exit__(self, *_):
        self.plc.close()
        (self.folder / "stall").unlink(missing_ok=True)
        self.server.__exit__()

    def row(self, part_id, columns):
        rows = self.server.logged(f"part_id, {columns}")
        (row,) = (row[1:] for row in rows if row[0] == part_id)
        return row

    @contextmanager
    def model_that_will(self, fault):
        (self.folder / fault).touch()
        yield
        (self.folder / fault).unlink()


def write_certificate(folder, name, *alternative_names):
    """Return a self-signed certificate and its key."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}-key.pem"
    usage = "digitalSignature,nonRepudiation,keyEncipherment,dataEncipherment,keyCertSign"
    options = "-addext", f"subjectAltName={','.join(alternative_names)}"
    options += "-addext", f"keyUsage={usage}", "-keyout", key, "-out", certificate
    done = run(
        "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}", *options
    )
    assert done.returncode == 0, done.stderr
    return certificate, key
