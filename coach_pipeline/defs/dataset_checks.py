"""A dataset's problems, as asset checks. An error blocks training, and a warning does not."""

from collections.abc import Iterator

import dagster as dg

from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.defs.metadata import table
from coach_pipeline.defs.stage import Check
from coach_pipeline.reporting.summary import Value

_MAX_ROWS = 100
_REST = "labels_are_sound"
# Each check's description, and the codes that fail it.
_CHECKS = {
    "images_open": (
        "Every labelled image is there, decodes, and has the size that it was labelled at.",
        "missing-image corrupt-image size-mismatch image-outside-dataset ambiguous-image "
        "unlisted-images unreadable-folder unread-images further-pages bit-depth dark-images "
        "clipped-images",
    ),
    _REST: ("The label files can be read, and their boxes and masks make sense.", ""),
    "splits_are_apart": (
        "There is a validation split, and nothing in it is also trained on.",
        "missing-split split-made unlabelled-test image-in-two-splits example-in-two-splits "
        "near-duplicates leaks-dropped image-in-two-classes correction-held-out",
    ),
    "classes_can_be_learnt": (
        "Each class has enough examples, large enough to be seen.",
        "no-objects class-without-objects few-examples small-objects similar-classes "
        "duplicate-class unknown-class dense-objects too-few-classes too-few-images "
        "imbalanced-classes no-good-class changed-class-ids",
    ),
}
_CHECK_OF = {code: name for name, (_, codes) in _CHECKS.items() for code in codes.split()}

CHECKS = [Check(name, description, blocking=True) for name, (description, _) in _CHECKS.items()]


def results(problems: Problems | None) -> Iterator[dg.AssetCheckResult]:
    """None is for a recipe whose dataset does not list its problems."""
    for name in _CHECKS:
        found = [p for p in problems or () if _CHECK_OF.get(p.code, _REST) == name]
        if found:
            rows: list[dict[str, Value]] = [
                {"severity": p.severity, "problem": p.message, "file": p.file}
                for p in found[:_MAX_ROWS]
            ]
            yield dg.AssetCheckResult(
                check_name=name,
                passed=False,
                severity=dg.AssetCheckSeverity["ERROR" if found[0].severity == "error" else "WARN"],
                metadata={"count": len(found), "problems": table(rows)},
            )
        elif problems is None:
            note = "This model's dataset checks itself, as it is read."
            yield dg.AssetCheckResult(check_name=name, passed=True, description=note)
        elif not problems.errors:  # After an error, the other checks have not seen everything.
            yield dg.AssetCheckResult(check_name=name, passed=True)
