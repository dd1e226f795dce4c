"""The queue for this machine's devices: first come, first served.

A place in it is a locked file, so a crash or a reboot gives it up.
"""

import fcntl
import json
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO

from coach_pipeline.contract.errors import TrainingError
from coach_pipeline.contract.events import Listener, Notice
from coach_pipeline.execution.context import RunContext, home_id, training_device
from coach_pipeline.execution.slots import Slot
from coach_pipeline.storage.locks import is_held, try_lock

QUEUE = Path("/tmp/coach-queue")  # Not in TMPDIR, since every user and home must find the same.
_EVERY_GPU = "gpu all"

_held: dict[int, IO[str]] = {}  # By thread. A thread that holds a device needs no other.
_keepers: dict[int, ExitStack] = {}
# Set by a thread that works for another, which would otherwise wait for itself.
on_behalf_of: ContextVar[int] = ContextVar("on_behalf_of")


def holder() -> int:
    """The thread in whose name this one holds a device."""
    return on_behalf_of.get(threading.get_ident())


@contextmanager
def held_to_the_end() -> Iterator[None]:
    """A device acquired in this block is held to its end, so that a run queues only once."""
    thread = holder()
    with ExitStack() as _keepers[thread]:
        try:
            yield
        finally:
            del _keepers[thread]


def held_files() -> list[int]:
    """For a child process to inherit, so that the device is held for as long as it lives."""
    return [ticket.fileno()] if (ticket := _held.get(holder())) else []


@contextmanager
def acquire_device(
    context: RunContext, purpose: str, emit: Listener, stop: threading.Event | None = None
) -> Iterator[None]:
    """Wait for the context's device, and hold it through the block."""
    thread = holder()
    with ExitStack() as place:
        if thread not in _held:
            wanted = _devices(context)
            ticket, ahead = place.enter_context(_join(wanted, purpose))
            _wait(ahead, wanted[0][:3].upper(), emit, stop)
            _held[thread] = ticket
            place.callback(_held.pop, thread)
            if keeper := _keepers.get(thread):
                keeper.push(place.pop_all())
        yield


def _wait(
    ahead: dict[Path, str], device: str, emit: Listener, stop: threading.Event | None
) -> None:
    told = 0
    while ahead := {path: other for path, other in ahead.items() if is_held(path)}:
        if told != len(ahead):
            told, first = len(ahead), next(iter(ahead.values()))
            emit(Notice(message=f"Waiting for the {device}, behind {told}. Next: {first}."))
        if stop and stop.is_set():
            raise TrainingError("Stopped on request.")
        time.sleep(0.2)


def _devices(context: RunContext) -> list[str]:
    if not (gpus := training_device(context).gpus):
        # A CPU can be shared, so neither homes nor a fleet's slots wait for each other.
        slot = Slot.current()
        return [f"cpu {home_id(context)} {slot.name}" if slot else f"cpu {home_id(context)}"]
    # A MIG slice's name does not say which card it is part of.
    return [f"gpu {gpu}" for gpu in gpus] if all(map(str.isdecimal, gpus)) else [_EVERY_GPU]


def _overlap(ours: list[str], theirs: list[str]) -> bool:
    if _EVERY_GPU in (*ours, *theirs):
        return ours[0].startswith("gpu") and theirs[0].startswith("gpu")
    return not set(ours).isdisjoint(theirs)


@contextmanager
def _join(devices: list[str], purpose: str) -> Iterator[tuple[IO[str], dict[Path, str]]]:
    """Our ticket, and the purpose of each earlier one for the same devices."""
    with suppress(FileExistsError):
        QUEUE.mkdir()
        QUEUE.chmod(0o777)
    path = QUEUE / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.ticket"
    with ExitStack() as stack:
        with _one_at_a_time():
            ahead = {
                other: words for other, theirs, words in _tickets() if _overlap(devices, theirs)
            }
            ticket = stack.enter_context(path.open("x"))
            stack.callback(path.unlink, missing_ok=True)
            os.fchmod(ticket.fileno(), 0o644)
            try_lock(ticket)
            print(json.dumps([devices, purpose]), file=ticket, flush=True)
        yield ticket, ahead


def _tickets() -> Iterator[tuple[Path, list[str], str]]:
    for path in sorted(QUEUE.glob("*.ticket")):
        with suppress(OSError, ValueError):
            if is_held(path):
                devices, purpose = json.loads(path.read_text())
                yield path, devices, purpose
            else:
                path.unlink()


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    folder = os.open(QUEUE, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)
