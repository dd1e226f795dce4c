"""What Prometheus is told."""

from typing import get_args

import prometheus_client as prometheus

from coach_runtime.station.log.records import Record
from coach_runtime.station.parts import JudgedPart
from coach_runtime.station.station import Station
from coach_runtime.verdicts.results import Outcome


def make_registry(station: Station) -> prometheus.CollectorRegistry:
    """Return the metrics, which follow the station from now on."""
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    parts = prometheus.Counter("coach_parts", "Parts, by verdict.", ["verdict"], registry=registry)
    for verdict in get_args(Outcome):
        parts.labels(verdict)
    seconds = prometheus.Histogram(
        "coach_inspection_seconds", "From an image's arrival to its verdict.", registry=registry
    )
    unlogged = prometheus.Counter(
        "coach_unlogged_parts",
        "Parts that could not be logged before their answer.",
        registry=registry,
    )
    for name, meaning, read in (
        (
            "model_version",
            "The live version, or 0.",
            lambda: station.live.loaded.model.version or 0,
        ),
        ("queue", "Parts that are waiting or being judged.", lambda: station.waiting),
        ("unwritten_rows", "Rows that wait for the log.", lambda: station.log.unwritten),
        ("problems", "How many problems /health lists.", lambda: len(station.problems)),
        (
            "silent_seconds",
            "Since the last part, or the start.",
            lambda: station.symptoms.silent_seconds,
        ),
        (
            "drift_score",
            "1 or more is drift. NaN: not known.",
            lambda: station.live.loaded.drift().score,
        ),
    ):
        prometheus.Gauge(f"coach_{name}", meaning, registry=registry).set_function(read)

    def count(part: JudgedPart, record: Record) -> None:
        if not part.purpose:
            parts.labels(record.part["verdict"]).inc()
        seconds.observe(part.milliseconds / 1000)
        unlogged.inc(not part.is_logged)

    station.on_record.append(count)
    return registry
