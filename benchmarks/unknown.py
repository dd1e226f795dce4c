"""`compact` on defects of kinds that nobody labelled."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from PIL import Image

from benchmarks import latency
from benchmarks.figures import Row, Workplace, read_json, spread
from benchmarks.measure import coach
from benchmarks.painting import KINDS, with_defect
from benchmarks.runs import Trained, shared, trained
from coach_pipeline import ImageDataset, load_model
from coach_pipeline.contract.average_precision import box_iou
from coach_pipeline.contract.labels import Sample
from coach_runtime.models.detector import DetectorModel
from coach_runtime.verdicts.operating_point import judge
from coach_runtime.verdicts.results import UNKNOWN, UnknownDetectorVerdict, Verdict
from coach_runtime.verdicts.rules import Rules

_SET = "ball-screw"
_TIMED_IMAGES = 8
_ALLOWED = 60  # Pixels along a pit.
_ONE_STEP = "num_epochs=1 epoch_size=4 learning_rate=1e-12 unknown_defects=false promote=false"


def measure(place: Workplace) -> Iterator[Row]:
    """The baseline is the same model without the check."""
    dataset = shared(place, _SET)
    run = trained(place, dataset, "auto")
    model = load_model(run.run)
    assert isinstance(model, DetectorModel)
    test = ImageDataset.validate(dataset).labels.splits["test"].samples
    good = [sample for sample in test if not sample.annotations]
    rates = f"escapes {run.result['escapes']:.1%}, false rejects {run.result['false_rejects']:.1%}"
    yield Row(f"`{_SET}`", f"{rates}; {run.cost}")
    for kind in KINDS:
        yield _on_a_new_kind(model, good, kind)

    results = [_with_and_without(model, sample.open(), Rules()) for sample in good]
    ours, theirs = _rejected(results)
    yield Row("Good parts rejected", ours, theirs, target="+3 points")
    small = [sample for sample in test if 0 < _longest_side(sample) < _ALLOWED]
    results = [_with_and_without(model, one.open(), Rules(min_size=_ALLOWED)) for one in small]
    yield Row(f"Pits under a `min_size` of {_ALLOWED}, rejected", *_rejected(results))

    ways = {"with": model.inspect, "without": load_model(_without_the_check(dataset, run)).inspect}
    times = latency.milliseconds(ways, [Path(one.path) for one in good[:_TIMED_IMAGES]])
    ours, theirs = (f"{median(each):.0f} ms" for each in times.values())
    yield Row("The time for one part", ours, theirs, spread(*times.values()), "1.5x")


def _on_a_new_kind(model: DetectorModel, good: Sequence[Sample], kind: str) -> Row:
    results = []
    unknown = placed = 0
    for seed, sample in enumerate(good):
        image, (left, top, right, bottom) = with_defect(sample.open(), kind, seed)
        results.append(pair := _with_and_without(model, image, Rules()))
        if isinstance(pair[0], UnknownDetectorVerdict):
            regions = [one["bbox"] for one in pair[0].regions.to_coco(0)]
            unknown += 1
            placed += bool(box_iou([(left, top, right - left, bottom - top)], regions).any())
    ours, theirs = _rejected(results)
    ours += f"; {unknown} as `{UNKNOWN}`, {placed} with a region on the defect"
    return Row(f"Synthetic {kind}, rejected", ours, theirs, target="95%")


def _with_and_without(
    model: DetectorModel, image: Image.Image, rules: Rules
) -> tuple[Verdict, Verdict]:
    prediction = model.forward(image, model.backend())
    point = replace(model.operating_point, rules=rules)
    return judge(prediction, point), judge(prediction, replace(point, unknown_threshold=None))


def _rejected(results: Sequence[tuple[Verdict, Verdict]]) -> list[str]:
    sides = zip(*results, strict=True)
    return [f"{sum(one.verdict != 'ok' for one in side)} of {len(results)}" for side in sides]


def _longest_side(sample: Sample) -> float:
    return max((max(label.box_xywh[2:]) for label in sample.annotations), default=0)


def _without_the_check(dataset: Path, run: Trained) -> Path:
    if not (kept := run.home / "without.json").exists():
        options = [f"--set={one}" for one in (f"checkpoint={run.run}", *_ONE_STEP.split())]
        kept.write_text(json.dumps(coach("train", dataset, *options, COACH_HOME=str(run.home))))
    return Path(read_json(kept)["run_dir"])
