"""The part of a machine that a fleet's worker gives to one step."""

import os
from dataclasses import dataclass
from typing import Self

from coach_pipeline.runtime.devices import PCI_ORDER, VISIBLE

_SLOT, _SLOT_GPU = "COACH_SLOT", "COACH_SLOT_GPU"


@dataclass(frozen=True)
class Slot:
    """A worker's place for one step: a GPU of its own, or else a share of the CPU."""

    name: str
    gpu: int | None = None

    def enter(self) -> None:
        """For this process and those that it starts."""
        os.environ[_SLOT] = self.name
        if self.gpu is not None:
            os.environ.update(PCI_ORDER)
            os.environ[VISIBLE] = os.environ[_SLOT_GPU] = str(self.gpu)

    @classmethod
    def current(cls) -> Self | None:
        name, gpu = os.environ.get(_SLOT), os.environ.get(_SLOT_GPU)
        return cls(name, int(gpu) if gpu else None) if name else None
