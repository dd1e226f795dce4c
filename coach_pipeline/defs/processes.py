"""Keeps servers running: each is started again when it stops.

supervisord and circus lose sight of a dead server's children, which here are training runs, and
leave their servers running when they are killed themselves.
"""

import ctypes
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coach_runtime.console import say
from coach_runtime.errors import SetupError

_START_SECONDS = 90
_STOP_SECONDS = 45
_HEALTHY_SECONDS = 20  # One that fails sooner, and has never lasted as long, is set up wrongly.
_PAUSE_SECONDS = 1
_PR_SET_PDEATHSIG = 1


@dataclass
class Service:
    """A server, which starts at once in a process group of its own."""

    name: str
    command: Sequence[str]
    options: Mapping[str, Any] = field(default_factory=dict)  # For `subprocess.Popen`.
    stop_signal: int = signal.SIGTERM
    log: Path | None = None  # By default, its output is ours.
    # Whether its child processes have work under way. If so, they outlive it, and are stopped too.
    is_at_work: Callable[[], bool] | None = None

    def __post_init__(self) -> None:
        self._groups = set[int]()  # Of the processes that have died, or are being stopped.
        self._has_worked = False
        if self.log:
            self.log.write_text("")
        self._start()

    def _start(self) -> None:
        with self.log.open("a") if self.log else nullcontext() as log:
            self._process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=end_with_parent,
                **self.options,
            )
        self._started = time.monotonic()

    def require_running(self) -> None:
        if self._process.poll() is not None:
            raise SetupError(self._failure())

    def restart_if_dead(self) -> None:
        """Start it again if it has died. Raise SetupError if it failed and has never worked."""
        status = self._process.poll()
        if status is not None:
            self._groups.add(self._process.pid)
        if self._groups:
            self._signal_groups(0 if self.is_at_work and self.is_at_work() else signal.SIGKILL)
        if status is None:
            self._has_worked |= time.monotonic() > self._started + _HEALTHY_SECONDS
            return
        if status > 0 and not self._has_worked:
            raise SetupError(self._failure())
        with suppress(OSError):  # Our own output may be on a disk that is full.
            say(f"{self._failure()}\nStarting it again.")
        time.sleep(_PAUSE_SECONDS)
        with suppress(OSError):
            self._start()

    def stop(self) -> None:
        """Send the stop signal, wait, and kill whatever is left."""
        deadline = time.monotonic() + _STOP_SECONDS
        self._groups.add(self._process.pid)
        if self.is_at_work:
            self._signal_groups(self.stop_signal)
        else:
            self._process.send_signal(self.stop_signal)
        while time.monotonic() < deadline:
            self._signal_groups(0)
            if self._process.poll() is not None and not (self.is_at_work and self._groups):
                break
            time.sleep(0.1)
        self._signal_groups(signal.SIGKILL)
        self._process.wait()

    def _signal_groups(self, number: int) -> None:
        """Signal each process group, and forget those that have ended."""
        for group in list(self._groups):
            try:
                os.killpg(group, number)
            except ProcessLookupError:
                self._groups.remove(group)

    def _failure(self) -> str:
        if not self.log:
            return f"{self.name} has stopped."
        with self.log.open("rb") as file:
            file.seek(max(self.log.stat().st_size - 2000, 0))
            end = "\n".join(file.read().decode(errors="replace").splitlines()[-5:])
        return f"{self.name} has stopped. {self.log} ends with:\n{end}"


class Supervisor(ExitStack):
    """Stops its services at the end of the block, the last one first."""

    def __init__(self) -> None:
        super().__init__()
        self._services: list[Service] = []

    def add(self, service: Service) -> None:
        self._services.append(service)
        self.callback(service.stop)

    def wait_until(self, check: Callable[[], object]) -> None:
        """Call `check` until it no longer raises SetupError."""
        deadline = time.monotonic() + _START_SECONDS
        while True:
            for service in self._services:
                service.require_running()
            try:
                check()
                return
            except SetupError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.2)

    def keep_running(self) -> None:
        """Restart the services that die, until KeyboardInterrupt."""
        while True:
            for service in self._services:
                service.restart_if_dead()
            time.sleep(0.5)


def end_with_parent() -> None:
    """Have this process sent SIGTERM when its parent dies, even by SIGKILL."""
    with suppress(AttributeError):  # Only Linux has this.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
