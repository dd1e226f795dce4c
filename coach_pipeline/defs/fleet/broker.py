"""Celery's settings, the same for runs and workers."""

from collections import Counter

from celery import Celery
from dagster_celery.config import dict_wrapper
from dagster_celery.make_app import make_app

from coach_pipeline.defs.fleet.services import Services

SETTINGS = {
    # A worker takes a step only when it has a free slot, and acknowledges it at once. So none
    # waits behind a long training, and none is delivered twice for lasting over an hour.
    "worker_disable_prefetch": True,
    "worker_prefetch_multiplier": 1,
    "broker_transport_options": {"visibility_timeout": 120},
    "broker_connection_max_retries": None,
    "result_backend_always_retry": True,
    "result_expires": 3600,
    "worker_proc_alive_timeout": 60,
    "worker_hijack_root_logger": False,
    "worker_redirect_stdouts": False,
    "task_default_queue": "dagster",
}


def celery_app(services: Services) -> Celery:
    config = dict_wrapper(dict(SETTINGS))
    return make_app({"broker": services.redis, "backend": services.redis, "config_source": config})


def count_slots(services: Services) -> Counter[str]:
    """Count each queue's slots, on the workers that answer within a second."""
    with celery_app(services) as app:
        workers = app.control.inspect(timeout=1)
        queues = workers.active_queues() or {}
        stats = workers.stats() or {}
    slots = Counter[str]()
    for name in queues.keys() & stats.keys():
        for queue in queues[name]:
            slots[queue["name"]] += stats[name]["pool"]["max-concurrency"]
    return slots
