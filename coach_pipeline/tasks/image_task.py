"""What every task of images shares: parts, an operating point, and a profile of its frames."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image
from typing_extensions import TypeVar

from coach_pipeline.contract.labels import Split
from coach_pipeline.contract.reference import Reference
from coach_pipeline.reporting.summary import Parity
from coach_pipeline.tasks.base import TOLERANCE, Assessment, Evidence, PredictionsT, Task
from coach_pipeline.tasks.labelled_parts import FramesOf, LabelledParts
from coach_pipeline.tasks.options import EvaluationOptions
from coach_pipeline.tasks.rates import add_calibration, add_rates
from coach_pipeline.tasks.thresholds import Calibration
from coach_pipeline.tasks.wrong_verdicts import JudgedSplit, most_missed_kind, wrong_galleries
from coach_runtime import files
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.model import Model
from coach_runtime.verdicts.operating_point import OperatingPoint

ImageModelT = TypeVar("ImageModelT", bound=ImageModel, default=Any)
ImageSplitT = TypeVar("ImageSplitT", bound=Split, default=Any)


@dataclass(frozen=True)
class JudgedParts:
    """The verdicts that the line would give on a split's parts, and on those of test."""

    calibration: Calibration | None  # If this split chose the thresholds.
    point: OperatingPoint
    splits: Sequence[JudgedSplit]  # Without the good parts that look faulty.

    def add_to(self, assessment: Assessment, options: EvaluationOptions, has_good: bool) -> None:
        """Add the two rates and their parts. `has_good` says that it was trained on good parts."""
        if self.calibration:
            add_calibration(assessment, self.calibration)
        assessment.verdicts = {one.name: one.verdicts for one in self.splits}
        assessment.mistakes = list(wrong_galleries(self.splits, self.point))
        add_rates(assessment, options, has_good, self.calibration, most_missed_kind(self.splits))


class ImageTask(Task[ImageModelT, ImageSplitT, PredictionsT]):
    unit = "images"

    @abstractmethod
    def parts(
        self, model: ImageModelT, split: ImageSplitT, predictions: PredictionsT, frames_of: FramesOf
    ) -> LabelledParts:
        """Return the split's parts as the line would see them, in its order."""

    @abstractmethod
    def calibrate(self, evidence: Evidence[ImageModelT, ImageSplitT, PredictionsT]) -> Calibration:
        """Choose the thresholds from a run's validation split."""

    def predict_unseen(self, model: ImageModelT, split: ImageSplitT) -> PredictionsT:
        """Run the model over a split of a dataset that it was not trained on."""
        return self.predict(model, split)

    def point_for(self, model: ImageModelT, split: ImageSplitT) -> OperatingPoint:
        """Return the operating point that the split's parts are judged at."""
        return model.operating_point

    def describe_data(self, splits: Mapping[str, ImageSplitT]) -> dict[str, Any]:
        """Return what the manifest records of the training images."""
        return {"bit_depth": splits["train"].bit_depth}

    def judge_parts(
        self, evidence: Evidence[ImageModelT, ImageSplitT, PredictionsT]
    ) -> JudgedParts:
        model = evidence.model
        calibration = self.calibrate(evidence) if evidence.run_dir else None
        point = self.point_for(model, evidence.split)
        parts = self.parts(model, evidence.split, evidence.predictions, evidence.frames_of)
        parts = parts.without(calibration.look_faulty if calibration else ())
        splits = [JudgedSplit(evidence.name, evidence.split, parts, parts.verdicts(point))]
        if evidence.test:
            parts = self.parts(model, *evidence.test, evidence.frames_of)
            splits.append(JudgedSplit("test", evidence.test[0], parts, parts.verdicts(point)))
        return JudgedParts(calibration, point, splits)


def check_outputs(
    run_dir: Path,
    model: Model,
    split: Split,
    inputs_of: Callable[[Image.Image], Mapping[str, NDArray[Any]]],
) -> Parity:
    """Compare a graph with PyTorch, output by output."""
    reference = Reference.read(run_dir / files.REFERENCE)
    first = split.samples[: len(reference.images)]
    outputs = (model.run(inputs_of(sample.open())) for sample in first)
    worst = reference.differences(outputs)
    faults = [
        f"{name} differ by {gap:.2g}, over the limit of {TOLERANCE}"
        for name, gap in worst.items()
        if gap > TOLERANCE
    ]
    measured = {f"{name}_difference": gap for name, gap in worst.items()}
    return Parity(measured | {"images": len(first)}, faults)
