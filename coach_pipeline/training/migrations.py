"""Opens the runs that earlier releases stored, so that they go on as they began."""

from collections.abc import Callable
from typing import Any

from coach_pipeline.contract.job import Job
from coach_pipeline.contract.params import BaseParams


def training_job(stored: Job, read_recorded: Callable[[], Job]) -> Job:
    """Return the job that trained a run, given the one in its job.json."""
    # An earlier release that was killed during the export left that step's job there.
    return stored if "train" in stored.steps else read_recorded()


def is_of_first_release(params: BaseParams, earlier: Job | None) -> bool:
    """Tell whether the run began before the parameters that were `added`, and none is given now."""
    added = set(params.added)
    return bool(earlier and added and added.isdisjoint([*earlier.params, *params.model_fields_set]))


def stated_params(params: BaseParams, earlier: Job | None) -> dict[str, Any]:
    """Return a job's parameters. A run of the first release keeps its defaults and names."""
    if is_of_first_release(params, earlier):
        given = params.model_dump(exclude_unset=True)
        return params.of_job(given).model_dump(mode="json", exclude=set(params.added))
    return params.model_dump(mode="json")


def as_if_keyed(earlier: Job, job: Job, is_stopped: bool = False) -> Job:
    """Return an earlier run's job, less the differences from `job` that an upgrade alone made.

    A job from before revisions counts as revision 1 if its run `is_stopped`, so that it can go on,
    or if it has no key that says otherwise.
    """
    changes: dict[str, Any] = {}
    if job.base and job.base.are(earlier.base):
        changes["base"] = job.base
    if is_stopped:
        changes["size_is_longer_side"] = job.size_is_longer_side
    is_pinned = job.trainer_key == job.image_digest
    is_first_revision = earlier.revision is None and (is_stopped or not earlier.trainer_key)
    if is_first_revision and job.revision == 1 and earlier.runner == job.runner and not is_pinned:
        changes["trainer_key"] = job.trainer_key
    return earlier.model_copy(update=changes)
