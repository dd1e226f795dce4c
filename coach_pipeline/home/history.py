"""Describes runs and versions, and how their data differ, for `coach runs` and `coach models`."""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from coach_pipeline.contract.events import Failed, Started
from coach_pipeline.contract.labels import LabelledImages
from coach_pipeline.home.gate import Decision
from coach_pipeline.home.registry import Registry
from coach_pipeline.tasks.rates import rates_in
from coach_pipeline.training.run_folder import Run
from coach_runtime import files
from coach_runtime.errors import ModelError
from coach_runtime.storage import json_sha256

_Labels = Counter[tuple[str, str]]  # Each one's class, and a hash of its shape.


class _Image(NamedTuple):
    split: str
    file: str
    sha256: str
    labels: _Labels


def describe_run(run: Run) -> dict[str, Any]:
    """Return a run's facts. A damaged run is described as such, so that it hides no other."""
    known = {"dataset": run.folder.parent.name, "run": run.folder.name, "run_dir": run.folder}
    try:
        job = run.job()
        status, reason = run_status(run)
        return known | {
            "status": status,
            "reason": reason,
            "model": job.recipe,
            "seconds": round(run.record().seconds) if run.has(files.TRAINING) else None,
            "metrics": run.metrics(),
            "params": job.params_in_effect,
            "dataset_fingerprint": job.dataset_fingerprint,
            "base_weights": job.base and job.base.source,
            "image_digest": job.image_digest,
            "device": job.device,
        }
    except ModelError as error:
        return known | {"status": "damaged", "reason": str(error), "metrics": {}, "params": {}}


def run_status(run: Run) -> tuple[str, str | None]:
    """Return the run's state in one word, and perhaps a reason."""
    if run.is_at_work:
        return "running", None
    if run.has(files.GATE):
        decision = Decision.read(run.folder / files.GATE)
        if decision.version is None:
            return "refused", " ".join([*decision.faults, *decision.advice])
        return "promoted", f"It is version {decision.version}."
    if run.has(files.MANIFEST):
        return "scored" if run.has(files.METRICS) else "exported", None
    failure = None
    for event in run.events():
        if isinstance(event, Started | Failed):
            failure = event if isinstance(event, Failed) else None
    if failure and failure.error != "Interrupted":
        return "failed", failure.message
    status = "trained" if run.has(files.TRAINING) else "stopped"
    return status, failure.message if failure else None


def rates_of(folder: Path) -> dict[str, float | None]:
    """Return a version's escapes and false rejects."""
    try:
        return rates_in(Run(folder).metrics())
    except ModelError:
        return rates_in({})


def describe_versions(registry: Registry) -> list[dict[str, Any]]:
    current = registry.current_number()
    switches = registry.switches()
    versions = []
    for number in registry.numbers():
        record = registry.record(number)
        versions.append(
            {
                "dataset": registry.folder.name,
                "version": number,
                "current": number == current,
                "rolled_back": switches.was_rolled_back(number),
                "forced": bool(record and record.verdict.faults),
                "damaged": record is None,
                "run": record and record.run,
                "created": record and f"{record.created:%Y-%m-%dT%H:%M:%SZ}",
                "metrics": record.verdict.candidate.overall if record else {},
                **rates_of(registry.path(number)),
                "model_dir": registry.path(number),
            }
        )
    return versions


def data_changes(before: Run, after: Run) -> list[dict[str, Any]] | None:
    """Describe each image that differs. Return None unless both runs list labelled images."""
    try:
        old, new = (list(_images(run)) for run in (before, after))
    except ModelError:
        return None
    changes = []
    # An image is known by its content, and failing that by its name.
    for fields in (("sha256", "split", "file"), ("sha256",), ("split", "file")):
        key = attrgetter(*fields)
        waiting: dict[object, list[_Image]] = {}
        for image in old:
            waiting.setdefault(key(image), []).append(image)
        unmatched = []
        for image in new:
            if twins := waiting.get(key(image)):
                changes += _between(twins.pop(0), image)
            else:
                unmatched.append(image)
        old = [image for images in waiting.values() for image in images]
        new = unmatched
    changes += [_change("added", image, image.labels, Counter()) for image in new]
    return changes + [_change("removed", image, Counter(), image.labels) for image in old]


def _images(run: Run) -> Iterator[_Image]:
    listed = LabelledImages.read(run.folder / files.DATASET)
    for name, split in listed.splits.items():
        for sample in split.samples:
            labels = Counter(
                (listed.classes[a.label], json_sha256([a.box_xywh, a.crowd, a.mask]))
                for a in sample.annotations
            )
            yield _Image(name, sample.file_name, sample.sha256, labels)


def _between(old: _Image, new: _Image) -> list[dict[str, Any]]:
    kinds = {
        "replaced": old.sha256 != new.sha256,
        f"moved from {old.split}": old.split != new.split,
        "relabelled": old.labels != new.labels,
    }
    kind = " and ".join(name for name, holds in kinds.items() if holds)
    return [_change(kind, new, new.labels - old.labels, old.labels - new.labels)] if kind else []


def _change(kind: str, image: _Image, added: _Labels, removed: _Labels) -> dict[str, Any]:
    def by_class(labels: _Labels) -> dict[str, int]:
        return dict(Counter(name for name, _ in labels.elements()))

    place = {"change": kind, "split": image.split, "file": image.file}
    return place | {"labels_added": by_class(added), "labels_removed": by_class(removed)}
