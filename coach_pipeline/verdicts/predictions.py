"""What a model saw in one image, with no threshold applied."""

from dataclasses import dataclass, field

from coach_pipeline.verdicts.frames import Floats, Frame
from coach_pipeline.vision.detections import Detections


@dataclass(frozen=True, eq=False)
class Prediction:
    frame: Frame | None = field(default=None, kw_only=True)  # Without one, no frame is checked.


@dataclass(frozen=True, eq=False)
class DetectorPrediction(Prediction):
    candidates: Detections  # Those under their thresholds show how near a part came to them.


@dataclass(frozen=True, eq=False)
class AnomalyPrediction(Prediction):
    score: float
    patch_map: Floats
    size_wh: tuple[int, int]


@dataclass(frozen=True, eq=False)
class ClassPrediction(Prediction):
    score: float
    patch_map: Floats
    size_wh: tuple[int, int]
    probabilities: dict[str, float]
    good_classes: list[str]
