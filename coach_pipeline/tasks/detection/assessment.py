"""All that one split says about a detector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from coach_pipeline.reporting.summary import Value
from coach_pipeline.tasks.detection import intervals
from coach_pipeline.tasks.detection.intervals import Estimate
from coach_pipeline.tasks.detection.mistakes import ErrorAnalysis, tally
from coach_pipeline.tasks.detection.suspects import find_suspects
from coach_pipeline.tasks.detection.thresholds import Choice, Curve
from coach_pipeline.tasks.detection.unrelated_prompts import Listening
from coach_pipeline.vision.average_precision import Matches
from coach_pipeline.vision.labels import Split

MIN_IMAGES = 30  # With fewer, the intervals hold less often than they say.
THIS_MODEL = "this model"


@dataclass(frozen=True)
class Standing:
    name: str
    ap: Estimate
    ap50: Estimate
    lead: Estimate | None  # This model's AP, less that one's.

    def row(self) -> dict[str, Value]:
        lead = str(self.lead) if self.lead else ""
        return {"model": self.name, "ap": str(self.ap), "ap50": str(self.ap50), "lead": lead}


def standings(ours: Matches, rivals: Mapping[str, Matches]) -> list[Standing]:
    models = {THIS_MODEL: ours, **rivals}
    draws = intervals.resample(list(models.values()))
    return [
        Standing(
            name,
            *intervals.scores(theirs, model),
            None if model is ours else intervals.difference(draws[0], theirs, len(ours.objects)),
        )
        for (name, model), theirs in zip(models.items(), draws, strict=True)
    ]


class Assessment:
    def __init__(
        self,
        classes: Sequence[str],
        split: Split,
        matches: Matches,
        choices: Sequence[Choice],
        rivals: Mapping[str, Matches],
        listening: Listening | None = None,
    ) -> None:
        self.classes, self.split, self.choices, self.listening = classes, split, choices, listening
        self.standings = standings(matches, rivals)
        self.curves = [Curve(matches, label) for label in range(len(classes))]
        self.analysis = ErrorAnalysis(split, matches)
        self.tally = tally(self.analysis, [choice.threshold for choice in choices])
        self.suspects = find_suspects(self.analysis)

    @property
    def faulty_passed(self) -> Estimate:
        parts = self.tally.parts
        return intervals.share(parts[True, False], parts[True, False] + parts[True, True])

    @property
    def good_rejected(self) -> Estimate:
        parts = self.tally.parts
        return intervals.share(parts[False, True], parts[False, False] + parts[False, True])

    def verdict(self) -> tuple[str, list[str]]:
        """`good`, `unsure` or `bad`, and sentences of which the first is the headline."""
        ours, *rivals = self.standings
        images = len(self.split.samples)
        if ours.ap.value is None:
            return "unsure", ["Its quality is not measurable: this split has no objects to find."]
        by_relation: dict[str, list[str]] = {}
        for rival in rivals:
            by_relation.setdefault(_relation(rival.lead, images), []).append(rival.name)
        sentences = [
            template.format(" and ".join(by_relation[relation]))
            for relation, template in _SENTENCES.items()
            if relation in by_relation
        ]
        if not ours.ap.value:
            sentences.insert(0, "Do not ship it: it finds none of the labelled objects.")
        sentences.append(f"It scores AP {ours.ap} on {images:,} image{'s' * (images != 1)}.")
        if images < MIN_IMAGES:
            sentences.append(f"With under {MIN_IMAGES} images, even that is rough. Label more.")
        doubts = [
            f"{name}: {choice.reason}"
            for name, choice in zip(self.classes, self.choices, strict=True)
            if not choice.is_met
        ][:5]
        if self.listening and not self.listening.passed:
            doubts.append(str(self.listening))
        if "worse" in by_relation or not ours.ap.value:
            return "bad", sentences + doubts
        is_sure = not doubts and "unclear" not in by_relation and images >= MIN_IMAGES
        return "good" if is_sure else "unsure", sentences + doubts


_SENTENCES = {
    "worse": "Do not ship it: it is worse than {}.",
    "better": "It is better than {}.",
    "same": "It scores exactly as {} does.",
    "unclear": "The validation set is too small to tell it from {}.",
}


def _relation(lead: Estimate | None, images: int) -> str:
    if lead is None or lead.low is None or lead.high is None:
        return "unclear"
    if lead.low == lead.high == 0:
        return "same"
    # On a handful of images, resamples are too much alike to show chance.
    if images < MIN_IMAGES / 3 or lead.low <= 0 <= lead.high:
        return "unclear"
    return "better" if lead.low > 0 else "worse"
