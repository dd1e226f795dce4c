"""Turns a chain of plain functions into assets, under whatever names they are to have."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from coach_pipeline.defs.form import refuse_step_config
from coach_pipeline.defs.partitions import Names
from coach_pipeline.stages.project import Project

Results = Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]
Compute = Callable[[dg.AssetExecutionContext, Project], Results]


@dataclass(frozen=True)
class Check:
    name: str
    description: str
    blocking: bool = False

    def spec(self, asset: dg.AssetKey, names: Names) -> dg.AssetCheckSpec:
        """Return a check with a result for each dataset, so that one never hides another's."""
        with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
            return dg.AssetCheckSpec(asset=asset, partitions_def=names.partitions, **vars(self))


@dataclass(frozen=True)
class Stage:
    compute: Compute
    checks: Sequence[Check]
    options: Mapping[str, Any]  # For `dg.asset`.

    @property
    def name(self) -> str:
        return self.compute.__name__

    def asset(
        self, names: Names, deps: Sequence[Any], peers: Sequence[dg.AssetKey]
    ) -> dg.AssetsDefinition:
        """Return an asset that calls the function with the project that the resources give."""
        key = names.key(self.name)
        define: Callable[..., dg.AssetsDefinition] = dg.asset(
            key=key,
            deps=deps,
            description=self.compute.__doc__,
            partitions_def=names.partitions,
            required_resource_keys={names.of("settings"), names.of("podman")},
            check_specs=[check.spec(key, names) for check in self.checks],
            group_name="coach",
            **self.options,
        )

        def step(context: dg.AssetExecutionContext) -> Iterator[Any]:
            settings = getattr(context.resources, names.of("settings"))
            podman = getattr(context.resources, names.of("podman"))
            with settings.open(context, podman) as project:
                # Its peers' too, so that the run fails at the first step and not after hours.
                refuse_step_config(context.run.run_config, peers, names.of("settings"))
                yield from self.compute(context, project)

        return define(step)


def stage(*checks: Check, **options: Any) -> Callable[[Compute], Stage]:
    return lambda compute: Stage(compute, checks, options)


def chain(
    stages: Sequence[Stage], names: Names, upstream: Sequence[Any] = ()
) -> list[dg.AssetsDefinition]:
    """Return the assets. Each depends on the one before it, and the first on `upstream`."""
    keys = [names.key(one.name) for one in stages]
    assets: list[dg.AssetsDefinition] = []
    for one in stages:
        assets.append(one.asset(names, assets[-1:] or upstream, keys))
    return assets
