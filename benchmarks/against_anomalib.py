"""Those of anomalib's models that need no hours of training, as baselines."""

import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from benchmarks import latency
from benchmarks.figures import Row, Workplace, read_json, spread
from benchmarks.runs import HeldOut, Trained, shared, trained
from coach_pipeline import load_model
from coach_pipeline.tasks.scores import auroc
from coach_runtime.storage import json_sha256

_TIMED_IMAGES = 3
_SMALL_SETS = ("aliens", "magnetic-tile-ad")  # On the others, PatchCore's memory bank takes hours.


@dataclass(frozen=True)
class Baseline:
    graph: Path
    good: list[float]  # The held-out parts' scores.
    faulty: list[float]

    def escapes(self, false_rejects: float) -> float:
        """Return its escapes at the threshold that rejects this share of the good parts."""
        highest_passed = sorted(self.good, reverse=True)[round(false_rejects * len(self.good))]
        return fmean(score <= highest_passed for score in self.faulty)


def fit(place: Workplace, model: str, ours: Trained, parts: HeldOut) -> Baseline:
    """Fit the model to every good image that coach was given, and score the held-out parts."""
    train = sorted(map(str, ours.good_images()))
    folder = place.folder / "anomalib" / f"{model}-{json_sha256(train)[:8]}"
    if not (folder / "scores.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        images = {"train": train, "test": [*map(str, [*parts.good, *parts.faulty])]}
        (folder / "images.json").write_text(json.dumps(images))
        script = Path(__file__).parent / "baselines" / "anomalib_model.py"
        subprocess.run([os.environ["ANOMALIB_PYTHON"], script, model, folder], check=True, stdout=2)
    paths = map(Path, read_json(folder / "images.json")["test"])
    scores = dict(zip(paths, read_json(folder / "scores.json"), strict=True))
    good, faulty = ([scores[path] for path in some] for some in (parts.good, parts.faulty))
    return Baseline(folder / "model.onnx", good, faulty)


def measure_patchcore(place: Workplace) -> Iterator[Row]:
    for name in _SMALL_SETS:
        yield from compare(place, trained(place, shared(place, name), "auto"), "Patchcore")


def compare(place: Workplace, ours: Trained, model: str) -> Iterator[Row]:
    parts = ours.test_parts()
    baseline = fit(place, model, ours, parts)
    area = auroc(baseline.good, baseline.faulty).value
    theirs = f"AUROC {area:.3f}, escapes {baseline.escapes(ours.result['false_rejects']):.1%}"
    yield Row(f"`{ours.name}`, against {model}", ours.figures, theirs, target="ahead")

    own = load_model(ours.run)
    ways = {"coach": own.inspect, model: latency.bare_graph(baseline.graph)}
    times = latency.milliseconds(ways, parts.good[:_TIMED_IMAGES])
    first, second = (f"{median(each):.0f} ms" for each in times.values())
    yield Row(f"One part, in {own.precision}", first, second, spread(times[model], times["coach"]))
