"""The frame checks: degraded frames that turn `ok`, clean ones that get `error`, and the cost."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import degradations, latency
from benchmarks.degradations import Degradation
from benchmarks.figures import Row, Workplace
from benchmarks.runs import SERVED_SET, shared, trained
from coach_pipeline import load_model
from coach_pipeline.contract.labels import LabelledImages, Sample
from coach_runtime.images.decoding import open_image
from coach_runtime.models.image_model import ImageModel
from coach_runtime.sampling import spread
from coach_runtime.verdicts.frames import measure
from coach_runtime.verdicts.operating_point import decide, judge

_DEGRADED = {"ball-screw": 30, "elpv-cls": 20, "visa-fryum": 10}  # With so many faulty frames.
_FROM_GOOD_PARTS = ("aliens", "magnetic-tile-ad", "ball-screw-ad")
_TIMED = ("ball-screw", "visa-fryum")
_TIMED_IMAGES = 6


def _run_of(place: Workplace, name: str) -> Path:
    return trained(place, shared(place, name), "auto").run


def _test_samples(run: Path) -> list[Sample]:
    return LabelledImages.read(run / "dataset.json").splits["test"].samples


def _verdicts(model: ImageModel, samples: Sequence[Sample]) -> list[str]:
    return [result.verdict for result in model.inspect_all(s.open for s in samples)]


def measure_degraded(place: Workplace) -> Iterator[Row]:
    """The baseline is the same model with its thresholds alone, on the same frames."""
    data = place.dataset.parent
    others = [sorted(data.glob("neu-det/test/*.jpg")), sorted(data.glob("aliens/train/good/*"))]
    kinds = {"common": degradations.common(others), "milder": degradations.MILDER}
    for name, count in ({SERVED_SET: 1} if place.is_short else _DEGRADED).items():
        model = load_model(run := _run_of(place, name))
        test = _test_samples(run)
        good = model.manifest.get("good_classes")
        classes = LabelledImages.read(run / "dataset.json").classes
        faulty = [
            s for s in test if any(classes[a.label] not in (good or ()) for a in s.annotations)
        ]
        pairs = zip(faulty, _verdicts(model, faulty), strict=True)
        caught = [sample for sample, verdict in pairs if verdict == "nok" or place.is_short]
        for kind, ways in kinds.items():
            samples = spread(caught, count)
            passed, unchecked = _passed(model, samples, ways)
            total = len(samples) * len(ways)
            causes = "".join(f"; {way} {n}" for way, n in passed.items())
            yield Row(
                f"`{name}`, {len(ways)} {kind} degradations: faulty frames that turn `ok`",
                f"{passed.total()} of {total} ({passed.total() / total:.1%}){causes}",
                f"{unchecked} ({unchecked / total:.1%})",
                target="1%",
            )


def _passed(
    model: ImageModel, samples: Sequence[Sample], ways: Mapping[str, Degradation]
) -> tuple[Counter[str], int]:
    """Return the frames that pass by degradation, and how many would without the checks."""
    chance, point = np.random.default_rng(0), model.operating_point
    passed, unchecked = Counter[str](), 0
    for image in (sample.open() for sample in samples):
        for way, degrade in ways.items():
            prediction = model.predict(degrade(image, chance))
            passed.update([way] * (decide(prediction, point).verdict == "ok"))
            unchecked += judge(prediction, point).verdict == "ok"
    return passed, unchecked


def measure_clean(place: Workplace) -> Iterator[Row]:
    for name in [SERVED_SET] if place.is_short else (*_DEGRADED, *_FROM_GOOD_PARTS):
        run = _run_of(place, name)
        verdicts = _verdicts(load_model(run), _test_samples(run))
        errors = verdicts.count("error")
        figure = f"{errors} of {len(verdicts)} ({errors / len(verdicts):.1%})"
        yield Row(f"`{name}`: clean test frames that get `error`", figure, target="2%")


def measure_cost(place: Workplace) -> Iterator[Row]:
    """Times the measures and every check by themselves, as a share of a whole `inspect`."""
    for name in [SERVED_SET] if place.is_short else _TIMED:
        part, checks = _milliseconds(_run_of(place, name))
        work = f"`{name}`: the frame checks, and the whole part"
        yield Row(work, f"{checks:.1f} ms", f"{part:.1f} ms", f"{checks / part:.1%}", "10%")


def _milliseconds(run: Path) -> tuple[float, float]:
    model = load_model(run)
    paths = [Path(sample.path) for sample in spread(_test_samples(run), _TIMED_IMAGES)]
    images = {path: open_image(path) for path in paths}
    embeddings = {path: model.forward(images[path], model.backend()).embedding for path in paths}

    def check(path: Path) -> object:
        return model.operating_point.unusable(measure(images[path], embeddings[path]))

    times = latency.milliseconds({"part": model.inspect, "checks": check}, paths)
    return median(times["part"]), median(times["checks"])
