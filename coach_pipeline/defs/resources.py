"""The run's settings, and the resource that runs the trainer."""

import errno
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import dagster as dg

from coach_pipeline.contract.errors import CoachError
from coach_pipeline.contract.events import Event, drain
from coach_pipeline.defs.form import settings_form
from coach_pipeline.defs.relay import Relay
from coach_pipeline.home.layout import Home
from coach_pipeline.home.project import Project

Result = TypeVar("Result")


class Projects:
    """Opens a partition's project, with the Launchpad's settings on top of coach.yaml."""

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        self._overrides = overrides

    @contextmanager
    def open(self, context: dg.AssetExecutionContext) -> Iterator[Project]:
        """Within the block, a user's mistake fails the asset with its message and nothing more."""
        home = Home()
        try:
            if first_use := home.create():
                context.log.info(first_use)
            yield Project(home, context.partition_key, self._overrides)
        except CoachError as error:
            raise dg.Failure(str(error), metadata={"error": type(error).__name__}) from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise dg.Failure(f"The disk of {home.folder} is full. Free some space.") from None


@dg.resource(config_schema=settings_form(), description="Overrides coach.yaml for this run.")
def settings_resource(context: dg.InitResourceContext) -> Projects:
    return Projects(context.resource_config or {})


class PodmanResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Runs the trainer in a container, or as a local process, and streams its events."""

    def run(
        self, context: dg.AssetExecutionContext, events: Generator[Event, None, Result]
    ) -> Result:
        """However this ends, Terminate included, the container has ended too."""
        return drain(events, *self.listeners(context))

    def listeners(self, context: dg.AssetExecutionContext) -> list[Callable[[Event], None]]:
        return [Relay(context)]
