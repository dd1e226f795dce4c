"""This machine's GPUs and cores. A GPU is known by nvidia-smi's index, as CDI knows it."""

import math
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Literal, TypeVar

from coach_runtime.errors import SettingsError, SetupError

DeviceChoice = Literal["auto", "cuda", "cpu"]
VISIBLE = "CUDA_VISIBLE_DEVICES"
PCI_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # Or CUDA numbers the fastest card first.
_NO_DEVICES = 6  # nvidia-smi's exit status where there is a driver but no card.
In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class Device:
    kind: Literal["cuda", "cpu"]
    reason: str
    gpus: tuple[str, ...] = ()
    ordinal: int = 0  # CUDA's number, in this process, for the first of them.
    fell_back: bool = False  # There may be a GPU, so the user must hear that it is not used.


def choose_device(choice: str, gpus: str | None = "all") -> Device:
    if choice not in ("auto", "cuda", "cpu"):
        raise SettingsError(f"Unknown device {choice!r}. Choose from: auto, cpu, cuda.")
    if choice == "cpu" or gpus is None:
        return Device("cpu", "device is cpu" if gpus else "gpus is None")
    cards = find_gpus()
    if not cards:  # Tell a broken driver from having none.
        try:
            with suppress(OSError):
                nvidia_smi("-L")
        except SetupError as error:
            if choice == "cuda":
                raise
            return Device("cpu", f"device is auto, and {error}", fell_back=True)
    visible = _visible_gpus(cards)
    if not visible:
        lack = f"{VISIBLE} hides every GPU" if cards else "no NVIDIA GPU was found"
        if choice == "auto":
            return Device("cpu", f"device is auto, and {lack}")
        fix = "Unset it" if cards else "Install the driver and run `coach doctor`"
        raise SetupError(f"device is cuda, but {lack}. {fix}, or set device to auto or cpu.")
    chosen = visible if gpus == "all" else [_index(name, cards) for name in gpus.split(",")]
    if not set(chosen) <= set(visible):
        raise SettingsError(
            f"gpus is {gpus}, but `nvidia-smi -L` and {VISIBLE} offer only {','.join(visible)}. "
            "Choose from those."
        )
    reason = f"device is {choice}, and an NVIDIA GPU was found"
    return Device("cuda", reason, tuple(dict.fromkeys(chosen)), visible.index(chosen[0]))


def find_gpus() -> list[str]:
    """Return a line for each GPU, in the order of their indices."""
    try:
        return [line for line in nvidia_smi("-L") if line.startswith("GPU ")]
    except SetupError:
        return []
    except OSError:  # A container can be given a GPU without the driver's tools.
        return [str(path) for path in sorted(Path("/dev").glob("nvidia[0-9]*"))]


def nvidia_smi(*arguments: str) -> list[str]:
    """Run it and return its lines. Raise FileNotFoundError if it is not installed."""
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, timeout=30, check=False
        )
    except subprocess.TimeoutExpired:
        said = "no answer"
    else:
        if done.returncode == _NO_DEVICES:
            return []
        if not done.returncode:
            return done.stdout.splitlines()
        said = " ".join((done.stdout + done.stderr).split())
    raise SetupError(
        f"nvidia-smi failed ({said:.200}). Restart the machine, as a driver's upgrade needs, or "
        "install the driver again."
    )


def usable_cores() -> int:
    """Return the cores that this process may run on, or its quota of them if that is less."""
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), cpu_quota() or sys.maxsize)
    return os.cpu_count() or 1


@cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the least quota, in whole cores, of this process's cgroup and those above it."""
    quotas: list[int] = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # Version 2, or version 1.
                top = root / "sys/fs/cgroup" / controllers
                own = PurePosixPath(group.lstrip("/"))
                quotas += filter(None, (_quota_of(top / one) for one in (own, *own.parents)))
    return min(quotas, default=None)


def _quota_of(group: Path) -> int | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # With no limit, it is `max` or -1.
            quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


def _visible_gpus(cards: list[str]) -> list[str]:
    """Return their indices in CUDA's order. As CUDA does, stop at a name that is no card's."""
    if VISIBLE not in os.environ:
        return [str(index) for index in range(len(cards))]
    return list(takewhile(bool, (_index(name, cards) for name in os.environ[VISIBLE].split(","))))


def _index(name: str, cards: list[str]) -> str:
    """Return the index of a card named by index or UUID. A MIG slice keeps its name."""
    name = name.strip()
    for index, card in enumerate(cards):
        if name == str(index) or (name.startswith("GPU-") and name in card):
            return str(index)
    return name if cards and name.startswith("MIG-") else ""


def prefetched(
    work: Callable[[In], Out], items: Iterable[In], ahead: int, threads: int | None = None
) -> Iterator[Out]:
    """Map `work` over the items in threads, at most `ahead` in front, so memory stays flat."""
    pending: deque[Future[Out]] = deque()
    with ThreadPoolExecutor(threads or min(usable_cores(), ahead)) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
