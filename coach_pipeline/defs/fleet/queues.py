"""The queues that steps go to. Importing this needs no `fleet` extra."""

import os

GPU, CPU = "gpu", "cpu"
DEFAULT = "dagster"  # Of a step that names none, such as another project's. It counts as `cpu`.
WORKER_VARIABLE = "COACH_WORKER"

ON_CPU = {"dagster-celery/queue": CPU}
ON_GPU = {"dagster-celery/queue": GPU}
# Redis serves low numbers first. So runs that have begun finish before more are trained.
ON_GPU_LAST = {**ON_GPU, "dagster-celery/priority": "9"}


def worker_name() -> str | None:
    """Return the name of the worker that this process belongs to, if any."""
    return os.environ.get(WORKER_VARIABLE)
