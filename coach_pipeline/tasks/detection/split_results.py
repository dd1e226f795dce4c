"""All that one split says about a detector, and what of that stands against it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coach_pipeline.contract.average_precision import Matches
from coach_pipeline.contract.labels import Split
from coach_pipeline.reporting.summary import Value
from coach_pipeline.tasks.detection import metrics
from coach_pipeline.tasks.detection.mistakes import ErrorAnalysis, find_suspects, tally
from coach_pipeline.tasks.detection.thresholds import Curve, step_of
from coach_pipeline.tasks.detection.unrelated_prompts import PromptCheck
from coach_pipeline.tasks.options import EvaluationOptions
from coach_pipeline.tasks.scores import Estimate, Objection, Threshold, share

MIN_IMAGES = 30  # With fewer, the intervals hold less often than they say.
MIN_OBJECTS = 5  # With none found of so many, recall's 95% interval lies below a half.
_CHANCE_AP50 = 0.01  # Boxes strewn over an image hit an object now and then.
_SENTENCES = {
    "worse": "It is worse than {}.",
    "better": "It is better than {}.",
    "same": "It scores exactly as {} does.",
    "unclear": "The validation set is too small to tell it from {}.",
}


@dataclass(frozen=True)
class ModelScores:
    name: str
    ap: Estimate
    ap50: Estimate
    lead: Estimate | None  # The evaluated model's AP, less this one's.

    def row(self) -> dict[str, Value]:
        lead = str(self.lead) if self.lead else ""
        return {"model": self.name, "ap": str(self.ap), "ap50": str(self.ap50), "lead": lead}


def compare_models(ours: Matches, baselines: Mapping[str, Matches]) -> list[ModelScores]:
    models = {"this model": ours, **baselines}
    draws = metrics.resample(list(models.values()))
    return [
        ModelScores(
            name,
            *metrics.scores(theirs, model),
            None if model is ours else metrics.difference(draws[0], theirs, len(ours.objects)),
        )
        for (name, model), theirs in zip(models.items(), draws, strict=True)
    ]


class SplitResults:
    def __init__(
        self,
        split: Split,
        matches: Matches,
        thresholds: Sequence[Threshold],
        baselines: Mapping[str, Matches],
        prompt_check: PromptCheck | None = None,
    ) -> None:
        self.split = split
        self.classes = split.classes
        self.thresholds = thresholds
        self.prompt_check = prompt_check
        self.models = compare_models(matches, baselines)
        self.curves = [Curve(matches, label) for label in range(len(self.classes))]
        self.analysis = ErrorAnalysis(split, matches)
        self.tally = tally(self.analysis, [threshold.value for threshold in thresholds])
        self.suspects = find_suspects(self.analysis, [threshold.value for threshold in thresholds])

    def objections(self, options: EvaluationOptions) -> Iterator[Objection]:
        """Yield the objections to each class, at the thresholds that the line will use."""
        ap50 = self.analysis.matches.precision()[0, :, 0]
        for name, curve, threshold, its_ap50 in zip(
            self.classes, self.curves, self.thresholds, ap50, strict=True
        ):
            step = step_of(threshold.value)
            goal = options.goal_of(name)
            right = int(curve.right[step])
            wrong = int(curve.wrong[step])
            if curve.objects >= MIN_OBJECTS and (not right or its_ap50 < _CHANCE_AP50):
                luck = f", but for {right} by chance among {wrong:,} false alarms" if right else ""
                yield Objection(
                    f"It never finds {name}: none of {curve.objects:,} objects{luck}.",
                    "Label more examples of a class that is never found, or raise num_epochs. For "
                    "small objects, raise image_size or set tile_size.",
                    "missed_class",
                )
            if goal.least and (curve.objects or name in options.goals):
                total = curve.objects if goal.measure == "recall" else right + wrong
                reached = share(right, total)
                if (reached.value or 0) < goal.least:
                    yield Objection(
                        f"It misses the goal {goal} for {name}: its {goal.measure} is {reached}.",
                        "Train for longer or on more images, or lower the goal.",
                        "missed_goal",
                    )

    def findings(self) -> list[str]:
        """Return its score, and how it stands beside each baseline."""
        ours, *baselines = self.models
        images = len(self.split.samples)
        if ours.ap.value is None:
            return ["Its quality is not measurable: this split has no objects to find."]
        by_relation: dict[str, list[str]] = {}
        for other in baselines:
            by_relation.setdefault(_relation(other.lead, images), []).append(other.name)
        sentences = [
            template.format(" and ".join(by_relation[relation]))
            for relation, template in _SENTENCES.items()
            if relation in by_relation
        ]
        return [*sentences, f"It scores AP {ours.ap} on {images:,} image{'s' * (images != 1)}."]

    def doubts(self) -> Iterator[Objection]:
        """Yield what leaves its scores for objects in doubt."""
        if len(self.split.samples) < MIN_IMAGES:
            reason = f"With under {MIN_IMAGES} images, its scores are rough."
            yield Objection(reason, "Label more validation images.")
        counts = zip(self.classes, (curve.objects for curve in self.curves), strict=True)
        if rare := [name for name, count in counts if count < MIN_OBJECTS]:
            reason = f"There are too few objects to tell whether it finds {', '.join(rare)}."
            yield Objection(reason, "Add examples of the rare classes to the validation images.")
        matches = self.analysis.matches
        limit = self.split.detection_limit
        lowest = np.array([threshold.value for threshold in self.thresholds]).min()
        full = (rows for rows in self.analysis.rows_by_image if len(rows) >= limit)
        if count := sum(matches.scores[rows[-1]] > lowest for rows in full):
            yield Objection(
                f"In {count} image(s), the limit of {limit} scored detections cuts above a "
                "threshold, so the line will get more than these figures count.",
                "Train for longer, or set a goal for precision, such as `precision >= 0.9`.",
            )
        if self.prompt_check and not self.prompt_check.passed:
            yield Objection(str(self.prompt_check), "Raise `negative_prompts`, and train again.")


def _relation(lead: Estimate | None, images: int) -> str:
    if lead is None or lead.low is None or lead.high is None:
        return "unclear"
    if lead.low == lead.high == 0:
        return "same"
    # On a handful of images, resamples are too much alike to show chance.
    if images < MIN_IMAGES / 3 or lead.low <= 0 <= lead.high:
        return "unclear"
    return "better" if lead.low > 0 else "worse"
