"""Real programs for the other end of a station's protocols, on loopback. See `make .venv/peers`."""

import importlib.util
import json
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Self

from benchmarks.deployment import wait_until

FOLDER = Path(sys.prefix) / "peers"
MEDIAMTX = FOLDER / "bin" / "mediamtx"
NODE_MODULES = FOLDER / "node_modules"
MOSQUITTO = "/usr/sbin/mosquitto"
FAKE_GIGE = "arv-fake-gv-camera-0.8"


@cache
def missing() -> str | None:
    """Say what this machine lacks, if anything."""
    programs = "mbpoll", MOSQUITTO, "mosquitto_sub", FAKE_GIGE, "node", str(MEDIAMTX)
    lacking = [program for program in programs if not shutil.which(program)]
    if not (NODE_MODULES.is_dir() and importlib.util.find_spec("gi")):
        lacking.append("what `make .venv/peers` installs")
    return f"this machine lacks {', '.join(lacking)}" if lacking else None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Peer:
    """A program that can be killed, frozen and started again."""

    def __init__(self, command: Sequence[object], port: int | None = None) -> None:
        self._command = list(map(str, command))
        self._port = port

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen(self._command, stdout=quiet, stderr=quiet)
        if port := self._port:
            wait_until(lambda: is_listening(port))

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)


def rtsp_server(folder: Path, port: int, password: str) -> Peer:
    """Anyone may publish to it. The user `station` may watch."""
    users = [
        {"user": "any", "permissions": [{"action": "publish"}]},
        {"user": "station", "pass": password, "permissions": [{"action": "read"}]},
    ]
    settings = {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"]}
    others = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
    config = folder / "mediamtx.yml"
    paths = {"all_others": None}
    config.write_text(json.dumps(settings | others | {"authInternalUsers": users, "paths": paths}))
    return Peer([MEDIAMTX, config], port)


def broker(folder: Path, port: int, *lines: str) -> Peer:
    config = folder / "mosquitto.conf"
    own = lines or ["allow_anonymous true"]
    config.write_text("\n".join(["user root", f"listener {port} 127.0.0.1", *own, ""]))
    return Peer([MOSQUITTO, "-c", config], port)
