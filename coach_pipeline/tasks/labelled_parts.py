"""Parts whose truth is known, with a model's predictions for them."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.labels import Sample, Split
from coach_pipeline.tasks.options import KINDS
from coach_pipeline.tasks.scores import Mistakes
from coach_runtime.images.locating import Pose
from coach_runtime.models import drift
from coach_runtime.models.dense_graph import UNKNOWN_HEATMAP
from coach_runtime.models.image_model import ImageModel, require_read
from coach_runtime.storage import json_sha256
from coach_runtime.verdicts.frames import Floats, Frame
from coach_runtime.verdicts.operating_point import (
    DetectorPrediction,
    OperatingPoint,
    Prediction,
    decide,
    is_lost,
    is_unknown,
    score_of,
)
from coach_runtime.verdicts.rules import Rules

PredictionT = TypeVar("PredictionT", bound=Prediction)


@dataclass(frozen=True, eq=False)
class MeasuredFrame:
    """What a detector's verdict needs of an image, beside its detections."""

    frame: Frame
    unknown_map: Floats | None = None

    def as_json(self) -> dict[str, Any]:
        if self.unknown_map is None:
            return self.frame.as_json()
        cells = b64encode(self.unknown_map.tobytes()).decode()
        return self.frame.as_json() | {"unknown_map": cells, "rows": len(self.unknown_map)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        if "unknown_map" not in fields:
            return cls(Frame.from_json(fields))
        cells = np.frombuffer(b64decode(fields["unknown_map"]), np.float32)
        return cls(Frame.from_json(fields), cells.reshape(fields["rows"], -1))


FramesOf = Callable[[ImageModel, Split], Sequence[MeasuredFrame]]


def measure_frames(model: ImageModel, split: Split) -> Sequence[MeasuredFrame]:
    """Measure the split's images, for a task whose predictions hold no frames."""
    openers = map(model.reader.opener, split.samples)
    if not model.backend().has_output(UNKNOWN_HEATMAP):
        return list(map(MeasuredFrame, drift.frames_of(model, openers)))
    measured = []
    for prediction in map(require_read, model.predict_all(openers)):
        assert isinstance(prediction, DetectorPrediction)
        assert prediction.frame
        measured.append(MeasuredFrame(prediction.frame, prediction.unknown_map))
    return measured


def with_poses(
    predictions: Sequence[PredictionT], samples: Sequence[Sample], rules: Rules
) -> list[PredictionT]:
    """Add where each part lies, if the regions follow it. Stored predictions do not say."""
    if not rules.reference:
        return list(predictions)
    poses = _poses_for(json_sha256([rules.reference, rules.region, rules.regions]))
    for sample in samples:
        if sample.pixels_key not in poses:
            poses[sample.pixels_key] = rules.locate(sample.open())
    pairs = zip(predictions, samples, strict=True)
    return [replace(one, pose=poses[sample.pixels_key]) for one, sample in pairs]


@lru_cache(2)
def _poses_for(rules_key: str) -> dict[str, Pose | None]:
    """Return the poses that are known so far under those rules, by image."""
    return {}


@dataclass(frozen=True)
class Verdicts:
    """For each part. One that gets `error` counts as rejected."""

    paths: Sequence[str]
    is_faulty: NDArray[np.bool_]
    is_rejected: NDArray[np.bool_]
    errors: Sequence[str] = ()  # Each good part that gets `error`: its file, and why.

    @classmethod
    def joined(cls, several: Sequence[Self]) -> Self:
        return cls(
            [path for one in several for path in one.paths],
            np.concatenate([one.is_faulty for one in several]),
            np.concatenate([one.is_rejected for one in several]),
            [error for one in several for error in one.errors],
        )

    def on_the_parts_of(self, other: "Verdicts") -> "Verdicts":
        """Return these verdicts for the other's parts, with its idea of what is faulty."""
        is_rejected = dict(zip(self.paths, self.is_rejected.tolist(), strict=True))
        chosen = np.array([is_rejected[path] for path in other.paths], np.bool_)
        return Verdicts(other.paths, other.is_faulty, chosen)

    def mistakes(self) -> dict[str, Mistakes]:
        """Return the escapes and the false rejects."""
        is_wrong = self.is_faulty != self.is_rejected
        found = {}
        for name in KINDS:
            among = self.is_faulty == (name == "escapes")
            found[name] = Mistakes(int(is_wrong[among].sum()), int(among.sum()))
        return found


@dataclass(frozen=True)
class LabelledParts:
    samples: Sequence[Sample]
    is_faulty: NDArray[np.bool_]
    predictions: Sequence[Prediction]

    def without(self, left_out: Collection[Sample]) -> "LabelledParts":
        paths = {sample.path for sample in left_out}
        return self.select([n for n, sample in enumerate(self.samples) if sample.path not in paths])

    def select(self, rows: list[int]) -> "LabelledParts":
        samples = [self.samples[n] for n in rows]
        predictions = [self.predictions[n] for n in rows]
        return LabelledParts(samples, self.is_faulty[rows], predictions)

    def verdicts(self, point: OperatingPoint) -> Verdicts:
        results = [decide(one, point) for one in self.predictions]
        is_rejected = np.array([result.verdict != "ok" for result in results], np.bool_)
        errors = [
            f"{sample.file_name}: {result.reason}"
            for sample, result, is_faulty in zip(self.samples, results, self.is_faulty, strict=True)
            if result.verdict == "error" and not is_faulty
        ]
        paths = [sample.path for sample in self.samples]
        return Verdicts(paths, self.is_faulty, is_rejected, errors)

    def scores(self, point: OperatingPoint) -> NDArray[np.float64]:
        """Return the model's own scores, whatever the frames are like."""
        return np.array([score_of(one, point) for one in self.predictions])

    def scores_on_the_line(self, point: OperatingPoint) -> NDArray[np.float64]:
        """Return the scores, with 1 for a part that is rejected at any main threshold."""
        is_rejected = [is_always_rejected(one, point) for one in self.predictions]
        return np.where(is_rejected, 1, self.scores(point))


def is_always_rejected(prediction: Prediction, point: OperatingPoint) -> bool:
    """Tell whether a part cannot pass at any main threshold."""
    is_unusable = bool(prediction.frame and point.unusable(prediction.frame))
    return is_unusable or is_lost(prediction, point) or is_unknown(prediction, point)
