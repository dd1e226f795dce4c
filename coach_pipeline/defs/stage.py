"""Turns a chain of plain functions into assets, under whatever names they are to have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from coach_pipeline.defs.partitions import Names
from coach_pipeline.defs.resources import as_step
from coach_pipeline.stages.project import Project

Results = Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]
Compute = Callable[[dg.AssetExecutionContext, Project], Results]


@dataclass(frozen=True)
class Check:
    name: str
    description: str
    blocking: bool = False


@dataclass(frozen=True)
class Stage:
    compute: Compute
    checks: Sequence[Check]
    options: Mapping[str, Any]  # For `dg.asset`.

    @property
    def name(self) -> str:
        return self.compute.__name__


def stage(*checks: Check, **options: Any) -> Callable[[Compute], Stage]:
    return lambda compute: Stage(compute, checks, options)


def chain(
    stages: Sequence[Stage], names: Names, upstream: Sequence[Any] = ()
) -> list[dg.AssetsDefinition]:
    """Return the assets. Each depends on the one before it, and the first on `upstream`."""
    keys = [names.key(one.name) for one in stages]
    assets: list[dg.AssetsDefinition] = []
    for one, key in zip(stages, keys, strict=True):
        define = dg.asset(
            key=key,
            deps=assets[-1:] or upstream,
            description=one.compute.__doc__,
            partitions_def=names.partitions,
            required_resource_keys={names.of("settings"), names.of("podman")},
            check_specs=[dg.AssetCheckSpec(asset=key, **vars(check)) for check in one.checks],
            group_name="coach",
            **one.options,
        )
        assets.append(define(as_step(one.compute, names, keys)))
    return assets
