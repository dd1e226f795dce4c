"""From sorted folders to parts, their trials, and whether the model passes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from coach_pipeline.acceptance.rates import Rate
from coach_pipeline.contract.events import Notice, Warned
from coach_pipeline.contract.labels import Sample
from coach_pipeline.datasets.index.listing import list_files
from coach_pipeline.datasets.index.tree import group_by
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.datasets.sorted_reading import ClassReader
from coach_runtime.errors import DatasetError
from coach_runtime.models.drift import known_hashes
from coach_runtime.models.image_model import ImageModel
from coach_runtime.verdicts.results import Verdict

_TRIAL = re.compile(r"\s*#\d+$")


class Goals(NamedTuple):
    """AIAG's limits for an attribute study."""

    effectiveness: float = 0.9
    escapes: float = 0.02
    false_rejects: float = 0.05


class Trial(NamedTuple):
    sample: Sample
    result: Verdict
    is_known: bool  # Whether the model was trained on this picture, or chose its threshold by it.


@dataclass(frozen=True)
class StudiedPart:
    name: str
    is_good: bool
    trials: list[Trial]

    @property
    def wrong_trials(self) -> list[Trial]:
        """An `error` keeps a part back, as `nok` does."""
        return [one for one in self.trials if (one.result.verdict == "ok") != self.is_good]

    @property
    def is_consistent(self) -> bool:
        return len({one.result.verdict for one in self.trials}) == 1

    @property
    def is_known(self) -> bool:
        return any(one.is_known for one in self.trials)

    def as_json(self) -> dict[str, Any]:
        fields = ("verdict", "score", "label", "reason")
        trials = []
        for sample, result, _ in self.trials:
            answer = result.to_dict()
            trials.append({"file": sample.file_name, **{name: answer[name] for name in fields}})
        about = {"part": self.name, "truth": "good" if self.is_good else "faulty"}
        return about | {
            "right": not self.wrong_trials,
            "trained_on": self.is_known,
            "trials": trials,
        }


@dataclass(frozen=True)
class Study:
    """A part is wrong if any of its trials is."""

    parts: list[StudiedPart]
    goals: Goals

    @cached_property
    def escapes(self) -> Rate:
        return _rate([part for part in self.parts if not part.is_good], self.goals.escapes)

    @cached_property
    def false_rejects(self) -> Rate:
        return _rate([part for part in self.parts if part.is_good], self.goals.false_rejects)

    @cached_property
    def mistakes(self) -> Rate:
        return _rate(self.parts, round(1 - self.goals.effectiveness, 9))

    @property
    def effectiveness(self) -> float:
        return 1 - (self.mistakes.value or 0)

    @property
    def repeatability(self) -> dict[str, Any]:
        """Of the parts with several trials, how many got one verdict in all."""
        repeated = [part for part in self.parts if len(part.trials) > 1]
        count = sum(part.is_consistent for part in repeated)
        share = count / len(repeated) if repeated else None
        return {"count": count, "parts": len(repeated), "rate": share}

    @property
    def rates(self) -> dict[str, Rate]:
        return {"Escapes": self.escapes, "False rejects": self.false_rejects}

    @property
    def reasons(self) -> list[str]:
        """Why it does not pass."""
        reasons = []
        for (name, rate), kind in zip(self.rates.items(), ("faulty", "good"), strict=True):
            if not rate.parts:
                reasons.append(f"{name} are not known. Add {kind} parts.")
            elif not rate.is_met:
                found = f"{rate.count:,} of {rate.parts:,} {kind} parts"
                reasons.append(f"{name} are {found}, over the goal of {100 * rate.goal:g}%.")
        if not self.mistakes.is_met:
            goal = f"{100 * self.goals.effectiveness:g}%"
            reasons.append(
                f"{self.effectiveness:.1%} of the parts are right, under the goal of {goal}."
            )
        return reasons

    @property
    def warnings(self) -> Iterator[str]:
        if known := [part.name for part in self.parts if part.is_known]:
            yield (
                f"The model was trained on {len(known):,} of these parts, or chose its threshold "
                f"by them, such as {known[0]}. They flatter it. Use parts that it has never seen."
            )
        trials = (trial for part in self.parts for trial in part.trials)
        if errors := [trial for trial in trials if trial.result.verdict == "error"]:
            yield (
                f"{len(errors):,} image(s) could not be judged, and count as rejected. For "
                f"{errors[0].sample.file_name}: {errors[0].result.reason}"
            )

    def as_json(self) -> dict[str, Any]:
        return {
            "passed": not self.reasons,
            "reasons": self.reasons,
            "escapes": self.escapes.as_json(),
            "false_rejects": self.false_rejects.as_json(),
            "effectiveness": self.effectiveness,
            "repeatability": self.repeatability,
            "trained_on": [part.name for part in self.parts if part.is_known],
            "warnings": list(self.warnings),
            "parts": [part.as_json() for part in self.parts],
        }


def run_study(model: ImageModel, folder: Path, reading: ReadOptions, goals: Goals) -> Study:
    is_good = _read(model, folder, reading)
    groups = _group_trials(list(is_good))
    for first, *others in groups:
        if differing := [one for one in others if is_good[one] != is_good[first]]:
            raise DatasetError(
                f"{folder / first.file_name} and {differing[0].file_name} show one part, as good "
                "and as faulty. Remove the wrong one."
            )
    reading.report(Notice(message=f"Judging {len(is_good):,} images of {len(groups):,} parts."))
    hashes = known_hashes(model)
    results = model.inspect_all(map(model.reader.opener, is_good))
    trials = {}
    for sample, result in zip(is_good, results, strict=True):
        is_copy = bool(model.profile and result.frame and model.profile.has_copy_of(result.frame))
        trials[sample] = Trial(sample, result, is_copy or sample.sha256 in hashes)
    parts = [
        StudiedPart(_part_of(group[0]), is_good[group[0]], [trials[one] for one in group])
        for group in groups
    ]
    return Study(parts, goals)


def _read(model: ImageModel, folder: Path, reading: ReadOptions) -> dict[Sample, bool]:
    """Return each image, and whether its part is good."""
    options = reading.options
    own = model.folder.manifest.fields.get("good_classes", ())
    good = [*options.good_classes, *(name for name in own if not options.says_verdict(name))]
    options = options.model_copy(update={"good_classes": good})
    reader = ClassReader(folder, list_files(folder), replace(reading, options=options))
    reader.problems.raise_errors()
    for problem in reader.problems:
        reading.report(Warned(message=str(problem)))
    splits = reader.sorted_images().splits.values()
    is_good = {
        replace(sample, annotations=()): not split.is_faulty(sample)
        for split in splits
        for sample in split.samples
    }
    if not reader.good:
        raise DatasetError(
            f"{folder} has no folder of good parts. Sort its images into good/ and other folders, "
            "or name the good one with --set good_classes=NAME."
        )
    return is_good


def _group_trials(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Group the images by part. Copies of one file show one part, whatever their names."""
    parts: dict[str, str] = {}  # Each name's, after those with a file in common are joined.

    def find(name: str) -> str:
        while parts.setdefault(name, name) != name:
            name = parts[name]
        return name

    firsts: dict[str, Sample] = {}
    for sample in samples:
        first = firsts.setdefault(sample.sha256, sample)
        parts[find(_part_of(sample))] = find(_part_of(first))
    ordered = sorted(samples, key=lambda sample: (_part_of(sample), len(sample.file_name)))
    return list(group_by(ordered, lambda sample: find(_part_of(sample))).values())


def _part_of(sample: Sample) -> str:
    return _TRIAL.sub("", str(PurePosixPath(sample.file_name).with_suffix("")))


def _rate(parts: Sequence[StudiedPart], goal: float) -> Rate:
    return Rate(sum(bool(part.wrong_trials) for part in parts), len(parts), goal)
