"""coach's Dagster code location, and the same definitions for another project to merge."""

from collections.abc import Sequence
from typing import Any

import dagster as dg

from coach_pipeline.defs.assemble import assemble
from coach_pipeline.defs.names import PLAIN, Names

__all__ = ["defs", "with_prefix"]

defs = assemble(PLAIN)


def with_prefix(key_prefix: str | Sequence[str], *, deps: Sequence[Any] = ()) -> dg.Definitions:
    """For `dg.Definitions.merge`. Jobs, sensors, resources and partitions get the prefix too.

    `deps` are your own assets, or their keys, that `dataset` comes after.
    """
    prefix = (key_prefix,) if isinstance(key_prefix, str) else tuple(key_prefix)
    return assemble(Names(prefix), deps)
