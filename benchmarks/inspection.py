"""`anomaly` on the tiles, also from few of them, and `classifier`."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Row, Workplace
from benchmarks.runs import Trained, shared, trained

TILES = "magnetic-tile-ad"


def _subset(place: Workplace, count: int) -> Path:
    """Links to an even spread of the good training images."""
    source = shared(place, TILES)
    if not (folder := place.folder / f"tiles-{count}").exists():
        (folder / "train/good").mkdir(parents=True)
        images = sorted((source / "train/good").iterdir())
        for image in (images[n * len(images) // count] for n in range(count)):
            (folder / "train/good" / image.name).symlink_to(image)
        for name in ("test", "ground_truth"):
            (folder / name).symlink_to(source / name)
    return folder


def _rates(run: Trained) -> str:
    metrics = run.result["metrics"]
    text = f"AUROC {metrics['test_auroc']:.3f}"
    text += f", passes {metrics['test_escape_rate']:.0%} of faulty parts"
    text += f", rejects {metrics['test_false_reject_rate']:.1%} of good ones"
    if high := metrics.get("expected_false_rejects_high"):
        text += f" (promised at most {high:.1%})"
    return f"{text}; {run.cost}, {run.exported_mb():.0f} MB"


def measure(place: Workplace) -> Iterator[Row]:
    tiles = trained(place, shared(place, TILES), "auto")
    yield Row(f"`{TILES}`", _rates(tiles), target="0.90 in 3 min, 60 MB")
    yield Row("The same from 16 good images", _rates(trained(place, _subset(place, 16), "auto")))
    cells = trained(place, shared(place, "elpv-cls"), "auto")
    yield Row("`elpv-cls`", _rates(cells), target="0.95 in 3 min")
