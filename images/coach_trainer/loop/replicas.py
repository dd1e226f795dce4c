"""The processes of a run that torchrun started. Alone, each function here is trivial."""

from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

T = TypeVar("T")


def join(device: torch.device) -> None:
    if distributed.is_available() and distributed.is_torchelastic_launched():
        # The others wait while the leader computes features or validates, however long that is.
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=1)
        )


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def is_leader() -> bool:
    """Tell whether this is the one process that validates, reads commands, reports and writes."""
    return rank() == 0


def gather(value: T) -> list[T]:
    """Return every process's value, in order of rank. Each waits for the others."""
    values: list[Any] = [value] * count()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def leaders(value: T) -> T:
    """Return the leader's value, in every process."""
    return gather(value)[0]
