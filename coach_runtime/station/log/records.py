"""What is handed to the log, in the form of its columns."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from coach_runtime.station.parts import Answer, JudgedPart, JudgedView
from coach_runtime.verdicts.drift import Drift
from coach_runtime.verdicts.results import ClassVerdict

PART_COLUMNS = (
    *("time", "part_id", "image_sha256", "verdict", "score", "label", "reason", "result"),
    *("model_version", "model_sha256", "milliseconds", "file", "file_stamp", "pixel_hash"),
    *("job", "lot", "view", "acknowledged", "key", "purpose"),
)
VIEW_COLUMNS = (
    *("view", "verdict", "score", "label", "reason", "result", "image_sha256"),
    *("model_version", "model_sha256"),
)
DRIFT_COLUMNS = ("time", "model_version", "images", "drifted", "score", "message", "model")
EVENT_COLUMNS = ("key", "time", "kind", "topic", "message", "ended", "acknowledged", "user")
MAX_RESULT_BYTES = 8192
_FINDINGS = ("regions", "detections")  # Of a verdict with both, the regions decided.


@dataclass(frozen=True)
class Record:
    """What the database is told at once: a part, or any other news. `waiting-*.json` has these."""

    # By column. If a row has its `key`, those columns of it change.
    part: Mapping[str, Any] = field(default_factory=dict)
    models: Sequence[Mapping[str, Any]] = ()
    views: Sequence[Mapping[str, Any]] = ()  # By column, at a station with jobs.
    drift: Sequence[Mapping[str, Any]] = ()  # By column, for each window that the part ends.
    is_in_folder: bool = False  # Whether the watched folder still has this version of the file.
    events: Sequence[Mapping[str, Any]] = ()  # By column. Each replaces any with its `key`.
    shadow: Sequence[Mapping[str, Any]] = ()  # A candidate's verdicts, beside the live ones.
    settings: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_verdict(cls, part: JudgedPart) -> Self:
        """Return only what must be in the log before the verdict is given."""
        fields = part.brief() | {"key": part.key, "purpose": part.purpose}
        return cls(fields, [view.loaded.facts for view in part.views])

    @classmethod
    def of(
        cls, part: JudgedPart, answer: Answer, drifts: Sequence[tuple[JudgedView, Drift]]
    ) -> Self:
        """Return it all: the part's answer, where its image came from, and the windows it ends."""
        source = vars(part.views[0].incoming) if part.job is None else {}
        result = _result(answer, part.deciding)
        fields = source | answer | {"result": result, "key": part.key, "purpose": part.purpose}
        views = [
            pick(VIEW_COLUMNS, own | {"view": view.name, "result": _result(own, view)})
            for view, own in zip(part.views, answer.get("views", {}).values(), strict=False)
        ]
        windows = [
            {"time": part.time, "model_version": view.loaded.model.version, **drift.to_dict()}
            | {"model": None if part.job is None else view.loaded.facts["name"]}
            for view, drift in drifts
        ]
        return cls(
            {name: fields[name] for name in PART_COLUMNS if name in fields},
            [view.loaded.facts for view in part.views],
            views,
            [pick(DRIFT_COLUMNS, window) for window in windows],
            source.get("is_in_folder", False),
        )


def _result(answer: Answer, view: JudgedView | None) -> str | None:
    """Encode the findings. A classifier's reject gains the box that shows where its defect is."""
    if view and isinstance(view.result, ClassVerdict) and answer["verdict"] == "nok":
        return encode_result(answer, {"focus": view.result.focus})
    return encode_result(answer)


def pick(columns: Sequence[str], fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: storable(fields.get(name)) for name in columns}


def storable(value: Any) -> Any:
    """Escape what SQLite cannot store: a file's name need not be UTF-8."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def encode_result(answer: Mapping[str, Any], more: Mapping[str, Any] = {}) -> str | None:
    """Return the task's own result as JSON of at most MAX_RESULT_BYTES, if it has one.

    A larger one loses its masks, and then its lowest scores, which `omitted` counts.
    """
    for name in (*_FINDINGS, "probabilities"):
        if name in answer:
            return _encode_within_limit(name, answer[name], more)
    return None


def _encode_within_limit(name: str, found: Any, more: Mapping[str, Any]) -> str:
    text = _compact({name: found, **more})
    if len(text) <= MAX_RESULT_BYTES:
        return text
    if name in _FINDINGS:
        boxes = [{key: one[key] for key in one if key != "segmentation"} for one in found]
        ranked: list[Any] = sorted(boxes, key=lambda one: -one["score"])
    else:
        ranked = sorted(found.items(), key=lambda pair: -pair[1])
    count = len(ranked)
    while len(text) > MAX_RESULT_BYTES:
        kept = ranked[:count] if name in _FINDINGS else dict(ranked[:count])
        text = _compact({name: kept, "omitted": len(ranked) - count, **more})
        count = count * MAX_RESULT_BYTES // len(text)
    return text


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
