"""Where and how a run is carried out."""

import os
import re
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from coach_pipeline.contract.job import CACHE_GB
from coach_pipeline.contract.params import Options
from coach_runtime.errors import SettingsError
from coach_runtime.locations import home_folder
from coach_runtime.models.devices import PCI_ORDER, VISIBLE, Device, DeviceChoice, choose_device
from coach_runtime.storage import json_sha256

_SLOT = "COACH_SLOT"
_SLOT_GPU = "COACH_SLOT_GPU"
SILENCE_SECONDS = 1800.0  # SAM 3's export is quiet for ten minutes on two cores.


@dataclass(frozen=True)
class Slot:
    """A worker's place for one step: a GPU of its own, or else a share of the CPU."""

    name: str
    gpu: int | None = None

    def enter(self) -> None:
        """Take the slot, for this process and those that it starts."""
        os.environ[_SLOT] = self.name
        if self.gpu is not None:
            os.environ.update(PCI_ORDER)
            os.environ[VISIBLE] = os.environ[_SLOT_GPU] = str(self.gpu)

    @classmethod
    def current(cls) -> Self | None:
        name = os.environ.get(_SLOT)
        gpu = os.environ.get(_SLOT_GPU)
        return cls(name, int(gpu) if gpu else None) if name else None


RunnerChoice = Literal["auto", "podman", "local"]


class Placement(Options):
    """The settings that say where training runs, shared by RunContext and coach.yaml."""

    runner: RunnerChoice = Field(
        default="auto", description="`podman`, `local`, or `auto`: podman if it is installed."
    )
    device: DeviceChoice = Field(
        default="auto", description="`cuda`, `cpu`, or `auto`: a GPU if there is one."
    )
    gpus: Annotated[str, Field(pattern=r"^(all|[\w-]+(,[\w-]+)*)$")] | None = Field(
        default="all", description="The GPUs to use: `all`, or nvidia-smi's indices, such as `1`."
    )
    processes: Annotated[int, Field(ge=1, le=64)] | None = Field(
        default=None,
        description="The most processes that share a step's batches. By default, one for each GPU.",
    )
    memory: Annotated[str, Field(pattern=r"^[1-9]\d*[mgMG]$")] | None = Field(
        default=None, description="The container's memory limit, such as `12g`."
    )
    image: Annotated[str, Field(pattern=r"^\w[\w./:@-]*$")] | None = Field(
        default=None, description="Pin the trainer image, as `NAME@sha256:DIGEST`."
    )
    cache_gb: float = Field(
        default=CACHE_GB, ge=0, description="The most disk that cached features take; 0 keeps none."
    )
    silence_seconds: Annotated[float, Field(gt=0)] | None = Field(
        default=SILENCE_SECONDS,
        description="Stop a trainer that says nothing for this long, unless it is paused.",
    )


@dataclass(frozen=True)
class RunContext:
    """`run_dir` receives all that the run makes. docs/configuration.md describes the rest."""

    run_dir: str | os.PathLike[str]
    _: KW_ONLY
    container_name: str | None = None
    gpus: str | None = "all"
    runner: RunnerChoice = "auto"
    device: DeviceChoice = "auto"
    processes: int | None = None
    memory: str | None = None
    image: str | None = None
    silence_seconds: float | None = SILENCE_SECONDS
    cache_dir: str | os.PathLike[str] | None = None
    cache_gb: float = CACHE_GB

    def __post_init__(self) -> None:
        Placement.model_validate({name: getattr(self, name) for name in Placement.model_fields})
        if self.gpus is None and self.device == "cuda":
            raise SettingsError("device is cuda, but gpus is None. Set gpus to `all`.")
        name = self.container_name
        if name is not None and not re.fullmatch(r"[a-zA-Z0-9][\w.-]*", name, re.ASCII):
            raise SettingsError(
                f"Bad container_name {name!r}. Use letters, digits, `_`, `.` and `-`, and start "
                "with a letter or digit."
            )


def cache_folder(context: RunContext) -> Path:
    return Path(context.cache_dir or home_folder() / "cache").resolve()


def home_id(context: RunContext) -> str:
    """Return an id for all runs that share a cache, as those of one home do."""
    return json_sha256(str(cache_folder(context)))[:16]


def training_device(context: RunContext) -> Device:
    return choose_device(context.device, context.gpus)


def weights_index(context: RunContext) -> Path:
    return cache_folder(context) / "shared-weights"
