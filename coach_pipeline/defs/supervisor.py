"""Keeps servers running: each is started again when it stops."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coach_pipeline.defs.processes import end_with_parent
from coach_runtime.errors import SetupError

_START_SECONDS, _STOP_SECONDS = 90, 45
_HEALTHY_SECONDS = 20  # One that fails sooner, and has never lasted as long, is set up wrongly.
_MAX_PAUSE_SECONDS = 8


@dataclass
class Service:
    name: str
    command: Sequence[str]
    stop_signal: int = signal.SIGTERM
    options: Mapping[str, Any] = field(default_factory=dict)  # For `subprocess.Popen`.
    log: Path | None = None  # By default, its output is ours.
    # Whether its child processes have work under way. If so, they outlive it, and are stopped too.
    is_at_work: Callable[[], bool] | None = None


class _Running:
    def __init__(self, service: Service) -> None:
        self.service, self.has_worked = service, False
        self._groups, self._pause, self._due = set[int](), 0.5, 0.0
        if service.log:
            service.log.write_text("")
        self._start()

    def _start(self) -> None:
        with ExitStack() as stack:
            log = stack.enter_context(self.service.log.open("a")) if self.service.log else None
            self.process = subprocess.Popen(
                self.service.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=end_with_parent,
                **self.service.options,
            )
        self._began, self._due = time.monotonic(), 0.0

    def failure(self) -> str:
        if not (log := self.service.log):
            return f"{self.service.name} has stopped."
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - 2000, 0))
            end = "\n".join(file.read().decode(errors="replace").splitlines()[-5:])
        return f"{self.service.name} has stopped. {log} ends with:\n{end}"

    def revive(self, say: Callable[[str], None]) -> None:
        now, is_at_work = time.monotonic(), self.service.is_at_work
        if self._groups:
            self._signal(0 if is_at_work and is_at_work() else signal.SIGKILL)
        if (status := self.process.poll()) is None:
            if now > self._began + _HEALTHY_SECONDS:
                self.has_worked, self._pause = True, 0.5
        elif status > 0 and not self.has_worked:
            raise SetupError(self.failure())
        elif not self._due:
            self._groups.add(self.process.pid)
            self._due, self._pause = now + self._pause, min(2 * self._pause, _MAX_PAUSE_SECONDS)
            with suppress(OSError):  # Our own output may be on a disk that is full.
                say(f"{self.failure()}\nStarting it again.")
        elif now > self._due:
            with suppress(OSError):
                self._start()

    def stop(self) -> None:
        deadline, number = time.monotonic() + _STOP_SECONDS, self.service.stop_signal
        if self.service.is_at_work:
            self._groups.add(self.process.pid)
            self._signal(number)
        else:
            self.process.send_signal(number)
        while (self.process.poll() is None or self._is_awaited()) and time.monotonic() < deadline:
            time.sleep(0.1)
        self._groups.add(self.process.pid)
        self._signal(signal.SIGKILL)
        self.process.wait()

    def _is_awaited(self) -> bool:
        self._signal(0)
        return bool(self.service.is_at_work and self._groups)

    def _signal(self, number: int) -> None:
        """Forgets the process groups that have ended."""
        for group in list(self._groups):
            try:
                os.killpg(group, number)
            except ProcessLookupError:
                self._groups.remove(group)


class Supervisor(ExitStack):
    """Services stop in the reverse of the order in which they started."""

    def __init__(self) -> None:
        super().__init__()
        self._running: list[_Running] = []

    def start(self, service: Service) -> None:
        self._running.append(running := _Running(service))
        self.callback(running.stop)

    def wait_until(self, check: Callable[[], object]) -> None:
        """`check` raises SetupError until they are ready."""
        deadline = time.monotonic() + _START_SECONDS
        while not (stopped := [one for one in self._running if one.process.poll() is not None]):
            try:
                check()
                return
            except SetupError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.2)
        raise SetupError(stopped[0].failure())

    def keep_running(self, say: Callable[[str], None]) -> None:
        """Until KeyboardInterrupt."""
        while True:
            for running in self._running:
                running.revive(say)
            time.sleep(0.5)
