"""coach's Dagster code location, and the same definitions for another project to merge."""

from collections.abc import Sequence
from typing import Any

import dagster as dg

from coach_pipeline.defs.jobs import assemble
from coach_pipeline.defs.partitions import PLAIN, Names
from coach_pipeline.defs.resources import PodmanResource
from coach_pipeline.training.runners import JobRequest, JobResult, Runner

__all__ = ["JobRequest", "JobResult", "PodmanResource", "Runner", "defs", "with_prefix"]

defs = assemble(PLAIN)


def with_prefix(
    key_prefix: str | Sequence[str], *, deps: Sequence[Any] = (), podman: Runner | None = None
) -> dg.Definitions:
    """Return the definitions for `dg.Definitions.merge`, with the prefix on every name.

    `deps` are your own assets, or their keys, that `dataset` comes after. `podman` runs every
    container: a PodmanResource, or any object with its `run`.
    """
    prefix = (key_prefix,) if isinstance(key_prefix, str) else tuple(key_prefix)
    return assemble(Names(prefix), deps, podman)
