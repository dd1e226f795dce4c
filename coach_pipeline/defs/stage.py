"""Turns a chain of plain functions into assets, under whatever names they are to have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from coach_pipeline.defs.form import refuse_step_config
from coach_pipeline.defs.names import Names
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
    """Each depends on the one before it, and the first on `upstream`."""
    assets: list[dg.AssetsDefinition] = []
    for one in stages:
        assets.append(_asset(one, names, assets[-1:] or upstream, stages))
    return assets


def _asset(
    stage: Stage, names: Names, after: Sequence[Any], peers: Sequence[Stage]
) -> dg.AssetsDefinition:
    key, settings, podman = names.key(stage.name), names.of("settings"), names.of("podman")

    def compute(context: dg.AssetExecutionContext) -> Results:
        emit = getattr(context.resources, podman).listener(context)
        is_first = stage.name == "dataset"
        with getattr(context.resources, settings).open(context, emit, is_first) as project:
            steps: Any = context.run.run_config.get("ops", {})
            for peer in peers:  # At the first step, and not after hours.
                own = steps.get(names.key(peer.name).to_python_identifier(), {})
                refuse_step_config(own.get("config"), settings)
            yield from stage.compute(context, project)

    asset: dg.AssetsDefinition = dg.asset(
        key=key,
        deps=after,
        description=stage.compute.__doc__,
        partitions_def=names.partitions,
        required_resource_keys={settings, podman},
        check_specs=[
            dg.AssetCheckSpec(c.name, asset=key, description=c.description, blocking=c.blocking)
            for c in stage.checks
        ],
        group_name="coach",
        **stage.options,
    )(compute)
    return asset
