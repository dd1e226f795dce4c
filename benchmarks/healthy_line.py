"""Drift's alarms on a line that makes 98% good parts, and on one whose lamp has dimmed."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from PIL import Image, ImageEnhance

from benchmarks.figures import Row, Workplace
from benchmarks.runs import shared, trained
from coach_pipeline.contract.labels import Sample
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.stages.calibration import shows_no_defect
from coach_runtime import files, load_model
from coach_runtime.models.drift import DriftDetector, find_profile, measure_all
from coach_runtime.models.image_model import ImageModel, require_read
from coach_runtime.verdicts.drift import PARTS
from coach_runtime.verdicts.profile import Measured

_SETS = ("ball-screw", "elpv-cls", "magnetic-tile-ad", "visa-fryum", "aliens", "ball-screw-ad")
_HEALTHY_PARTS, _FAULTY_SHARE = 5000, 0.02
_DARKER_LINES = 20
_MAX_DELAY = 100  # Parts.


class _Line:
    """Parts drawn at random from `test`. Each image is judged once, and then drawn many times."""

    def __init__(self, model: ImageModel, change: Callable[[Image.Image], Image.Image]) -> None:
        task = find_recipe(model.folder.manifest.recipe).task
        test = task.read_splits(model.folder.path / files.DATASET)["test"]

        def read(sample: Sample) -> Image.Image:
            return change(model.reader.opener(sample)())

        self._chance = random.Random(0)
        self._good: list[Measured] = []
        self._faulty: list[Measured] = []
        results = measure_all(model, (partial(read, sample) for sample in test.samples))
        for sample, result in zip(test.samples, results, strict=True):
            kind = self._good if shows_no_defect(test, sample) else self._faulty
            kind.append(require_read(result))

    def make(self, count: int) -> list[Measured]:
        shares = 1 - _FAULTY_SHARE, _FAULTY_SHARE
        kinds = self._chance.choices([self._good, self._faulty], shares, k=count)
        return [self._chance.choice(kind) for kind in kinds]


def _delay(detector: DriftDetector, parts: Sequence[Measured], dimmed_at: int) -> int:
    """Return how many parts after the change the server's first alarm comes."""
    for end in range(PARTS, len(parts) + 1, PARTS):
        if end > dimmed_at and detector.compare(parts[end - PARTS : end]).changes:
            return end - dimmed_at
    return len(parts)


def measure(place: Workplace) -> Iterator[Row]:
    for name in _SETS:
        run = trained(place, shared(place, name), "auto")
        model = load_model(run.run)
        assert isinstance(model, ImageModel)
        detector = DriftDetector(model, find_profile(model))
        healthy = _Line(model, lambda image: image)
        darker = _Line(model, lambda image: ImageEnhance.Brightness(image).enhance(0.7))
        parts = healthy.make(_HEALTHY_PARTS)
        windows = (parts[end - PARTS : end] for end in range(PARTS, len(parts) + 1))
        scores = [detector.compare(window).score for window in windows]
        alarms = sum(score >= 1 for score in scores)
        work = f"`{name}`, with `{model.folder.manifest.recipe}`"
        said = f"{alarms} of {len(scores):,} windows, highest score {max(scores):.2f}"
        yield Row(f"Alarms on a healthy line, {work}", said, target="0")
        starts = random.Random(0).sample(range(PARTS), _DARKER_LINES)
        lines = {start: healthy.make(start) + darker.make(4 * _MAX_DELAY) for start in starts}
        delay = max(_delay(detector, line, start) for start, line in lines.items())
        yield Row(f"Parts to an alarm, 30% darker, {work}", f"at most {delay}", target="100")
