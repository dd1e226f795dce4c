"""The queue for this machine's devices: first come, first served.

A place in it is a locked file, so a crash or a reboot gives it up.
"""

import fcntl
import json
import os
import stat
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO

from coach_pipeline.contract.events import Listener, Notice
from coach_pipeline.locks import is_held, try_lock
from coach_pipeline.training.context import RunContext, Slot, home_id, training_device
from coach_runtime.errors import SetupError, TrainingError

QUEUE = Path("/tmp/coach-queue")  # Not in TMPDIR, since every user and home must find the same.
_EVERY_GPU = "gpu all"
_SHARED_MODE = 0o1777  # With the sticky bit, users cannot delete each other's tickets.

_held: dict[int, IO[str]] = {}  # By thread. A thread that holds a device needs no other.
_keepers: dict[int, ExitStack] = {}
# Set by a thread that works for another, which would otherwise wait for itself.
on_behalf_of: ContextVar[int] = ContextVar("on_behalf_of")


def holder() -> int:
    """Return the thread in whose name this one holds a device."""
    return on_behalf_of.get(threading.get_ident())


@contextmanager
def hold_device() -> Iterator[None]:
    """Keep a device that is acquired in this block to its end, so that a run queues only once."""
    thread = holder()
    with ExitStack() as _keepers[thread]:
        try:
            yield
        finally:
            del _keepers[thread]


def held_files() -> list[int]:
    """Return the descriptors that a child inherits to hold the device for as long as it lives."""
    ticket = _held.get(holder())
    return [ticket.fileno()] if ticket else []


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


def is_taken(context: RunContext) -> bool:
    """Tell whether `acquire_device` would have to wait."""
    wanted = _devices(context)
    with _one_at_a_time():
        return holder() not in _held and any(_overlap(wanted, one) for _, one, _ in _tickets())


def _wait(
    ahead: dict[Path, str], device: str, emit: Listener, stop: threading.Event | None
) -> None:
    told = 0
    while ahead := {path: other for path, other in ahead.items() if is_held(path)}:
        if told != len(ahead):
            told = len(ahead)
            first = next(iter(ahead.values()))
            emit(Notice(message=f"Waiting for the {device}, behind {told}. Next: {first}."))
        if stop and stop.is_set():
            raise TrainingError("Stopped on request.")
        time.sleep(0.2)


def _devices(context: RunContext) -> list[str]:
    gpus = training_device(context).gpus
    if not gpus:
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
    """Yield our ticket, and the purpose of each earlier one for the same devices."""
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
    """Yield the tickets that are held, and delete the others where that is allowed."""
    for path in sorted(QUEUE.glob("*.ticket")):
        # Another user's stale ticket cannot be deleted. Nobody holds it, so nobody waits for it.
        with suppress(OSError, ValueError, TypeError):
            if not stat.S_ISREG(path.lstat().st_mode):
                continue
            if is_held(path):
                devices, purpose = json.loads(path.read_text())
                yield path, devices, purpose
            else:
                path.unlink()


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Lock the queue's folder, once it exists and is safe to share."""
    folder = _open_folder()
    try:
        _make_safe(folder)
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def _open_folder() -> int:
    """Return a descriptor of the queue's folder, which is made if it is missing."""
    with suppress(FileExistsError):
        QUEUE.mkdir()
        QUEUE.chmod(_SHARED_MODE)
    if not stat.S_ISDIR(QUEUE.lstat().st_mode):
        raise SetupError(
            f"{QUEUE} is a link or a file, where the queue for this machine's devices needs a "
            f"folder. Remove it: sudo rm {QUEUE}"
        )
    if not os.access(QUEUE, os.R_OK | os.W_OK | os.X_OK, effective_ids=True):
        raise SetupError(
            f"This user may not write to {QUEUE}, the queue for this machine's devices. Join its "
            f"group, or run: sudo chmod 1777 {QUEUE}"
        )
    return os.open(QUEUE, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _make_safe(folder: int) -> None:
    """Set the sticky bit on a folder that anyone can write to. Raise if that is not allowed."""
    mode = os.fstat(folder).st_mode
    if mode & stat.S_ISVTX or not mode & stat.S_IWOTH:
        return
    try:
        os.fchmod(folder, _SHARED_MODE)
    except PermissionError:
        raise SetupError(
            f"Any user can delete the tickets in {QUEUE}, so two runs could share a device. It "
            f"belongs to another user, whose next run puts that right. Or run: sudo chmod 1777 "
            f"{QUEUE}"
        ) from None
