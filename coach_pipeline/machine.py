"""What this machine has to compute with."""

import ctypes
import os
import signal
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from coach_pipeline.contract.errors import SettingsError, SetupError

DeviceChoice = Literal["auto", "cuda", "cpu"]
_SLOT, _SLOT_GPU = "COACH_SLOT", "COACH_SLOT_GPU"
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Device:
    kind: Literal["cuda", "cpu"]
    reason: str


@dataclass(frozen=True)
class Slot:
    """A worker's place for one step: a GPU of its own, or else a share of the CPU."""

    name: str
    gpu: int | None = None

    def enter(self) -> None:
        """For this process and those that it starts."""
        os.environ[_SLOT] = self.name
        if self.gpu is not None:
            # CUDA then numbers the GPUs as nvidia-smi and CDI do.
            os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[_SLOT_GPU] = str(self.gpu)

    @classmethod
    def current(cls) -> Self | None:
        name, gpu = os.environ.get(_SLOT), os.environ.get(_SLOT_GPU)
        return cls(name, int(gpu) if gpu else None) if name else None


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


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def end_with_parent() -> None:
    """For `preexec_fn`."""
    with suppress(AttributeError):  # Only Linux has this.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def home_folder() -> Path:
    if chosen := os.environ.get("COACH_HOME"):
        return Path(chosen).expanduser().absolute()
    made_by_init = all(Path(name).exists() for name in ("coach.yaml", "workspace.yaml", "datasets"))
    default = Path("coach_home")
    return Path.cwd() if made_by_init and not default.exists() else default.absolute()
