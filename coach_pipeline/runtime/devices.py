"""What this machine has to compute with."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coach_pipeline.contract.errors import SettingsError, SetupError

DeviceChoice = Literal["auto", "cuda", "cpu"]


@dataclass(frozen=True)
class Device:
    kind: Literal["cuda", "cpu"]
    reason: str


def find_gpus() -> list[str]:
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=False
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        # A container can be given a GPU without the driver's tools.
        return [str(path) for path in sorted(Path("/dev").glob("nvidia[0-9]*"))]
    return [line for line in listing.splitlines() if line.startswith("GPU ")]


def choose_device(choice: str) -> Device:
    if choice not in ("auto", "cuda", "cpu"):
        raise SettingsError(f"Unknown device {choice!r}. Choose from: auto, cpu, cuda.")
    if choice == "cpu":
        return Device("cpu", "device is cpu")
    if find_gpus():
        return Device("cuda", f"device is {choice}, and an NVIDIA GPU was found")
    if choice == "cuda":
        raise SetupError(
            "device is cuda, but no NVIDIA GPU was found (`nvidia-smi -L` lists none). "
            "Install the driver and run `coach doctor`, or set device to auto or cpu."
        )
    return Device("cpu", "device is auto, and no NVIDIA GPU was found")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
