"""Runs a command and streams its output, without ever leaving it behind."""

import contextlib
import os
import queue
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

from coach_pipeline.contract.events import Controlled, Event, Listener, Log, parse_event
from coach_runtime.errors import Interrupted, TrainingError

STOP_SECONDS = 30  # Longer than the trainer allows itself for a last checkpoint.
_MAX_LINE = 1 << 20


class LogTail:
    """The last lines of output, for an error message."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=20)

    def note(self, event: Event) -> None:
        if isinstance(event, Log) and event.text.strip():
            self._lines.append(event.text[:300])

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def after(self, message: str) -> str:
        return f"{message}\n\nThe end of the log:\n{self}" if self._lines else message


def run_command(
    command: Sequence[str],
    emit: Listener,
    *,
    observe: Callable[[Event], None],
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stop: threading.Event | None = None,
    has_lifeline: bool = False,
    silence_seconds: float | None = None,
    pass_fds: Sequence[int] = (),
) -> int:
    """Emit stdout as events and stderr as logs, then return the exit status.

    `observe` gets each event as it arrives, however slow `emit` is.
    An exception from `emit`, or setting `stop` from another thread, ends the command: through stdin
    if it has a lifeline, else by SIGTERM, and at last by SIGKILL.
    """
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=env,
        cwd=cwd,
        pass_fds=pass_fds,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # Ctrl-C comes to us, and we end the command in good order.
    )
    events: queue.SimpleQueue[Event | Exception | None] = queue.SimpleQueue()
    one_at_a_time = threading.Lock()
    heard_at = time.monotonic()
    is_paused = False

    def read(pipe: IO[str], parse: Callable[[str], Event]) -> None:
        with pipe:
            while line := pipe.readline(_MAX_LINE):
                try:
                    event = parse(line)
                    with one_at_a_time:
                        observe(event)
                        events.put(event)
                except Exception as error:  # Such as a full disk. The consumer raises it.
                    events.put(error)
        events.put(None)

    pipes = [(process.stdout, parse_event), (process.stderr, lambda s: Log(text=s.rstrip("\n")))]
    readers = [threading.Thread(target=read, args=pipe, daemon=True) for pipe in pipes]
    for reader in readers:
        reader.start()
    try:
        open_pipes = len(pipes)
        while open_pipes:
            if stop and stop.is_set():
                raise TrainingError("Stopped on request.")
            try:
                event = events.get(timeout=0.2)
            except queue.Empty:
                silence = 0 if is_paused else time.monotonic() - heard_at
                if silence_seconds and silence > silence_seconds:
                    raise Interrupted(
                        f"The trainer said nothing for {silence_seconds:g} seconds, so it was "
                        "stopped. If it is only slow, raise `silence_seconds`."
                    ) from None
                continue
            if event is None:
                open_pipes -= 1
            elif isinstance(event, Exception):
                raise event
            else:
                emit(event)
                heard_at = time.monotonic()
            if isinstance(event, Controlled) and event.action in ("pause", "resume", "stop"):
                is_paused = event.action == "pause"
        return process.wait()
    finally:
        _end(process, has_lifeline)
        for reader in readers:
            reader.join(1)


def _end(process: subprocess.Popen[str], has_lifeline: bool) -> None:
    def send(number: int) -> None:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    assert process.stdin is not None
    process.stdin.close()
    try:
        if not has_lifeline:
            send(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
    finally:
        send(signal.SIGKILL)
        process.wait()
