"""`anomaly` with `preset=fast`, and on very large photos."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image, ImageDraw

from benchmarks import latency
from benchmarks.figures import Row, Workplace, spread
from benchmarks.runs import GOOD_PART_SETS, shared, trained
from coach_pipeline import load_model

_TIMED_IMAGES = 4
_LARGE_WH, _SPOT = (6120, 4080), 12
_LARGE_GOOD, _LARGE_TESTED = 24, 10


def measure_fast(place: Workplace) -> Iterator[Row]:
    """The baseline is the default preset."""
    for name in GOOD_PART_SETS:
        dataset = shared(place, name)
        runs = [trained(place, dataset, "auto", *own) for own in (["preset=fast"], [])]
        ways = {str(run.run): load_model(run.run).inspect for run in runs}
        images = sorted(dataset.glob("test/good/*"))[:_TIMED_IMAGES]
        fast, usual = latency.milliseconds(ways, images).values()
        ours = f"{median(fast):.0f} ms; {runs[0].figures}"
        theirs = f"{median(usual):.0f} ms; {runs[1].figures}"
        yield Row(f"`{name}`", ours, theirs, spread(usual, fast))


def measure_large(place: Workplace) -> Iterator[Row]:
    """Enlarge `visa-fryum`'s good photos, and draw a synthetic dark spot on some."""
    folder = place.folder / "large"
    if not folder.exists():
        _write_large(shared(place, "visa-fryum"), folder)
    run = trained(place, folder, "auto")
    yield Row(f"25 megapixels, with a spot of {_SPOT} pixels", f"{run.figures}; {run.cost}")
    photos = sorted(folder.glob("test/spot/*"))[:2]
    milliseconds = median(latency.milliseconds({"": load_model(run.run).inspect}, photos)[""])
    peak = latency.peak_megabytes(run.run, photos)
    yield Row("Judging one", f"{milliseconds:.0f} ms, peak {peak:.0f} MB", target="1,500 MB")


def _write_large(source: Path, folder: Path) -> None:
    rng = np.random.default_rng(0)
    photos = iter(sorted(source.glob("train/good/*")))
    counts = {"train/good": _LARGE_GOOD, "test/good": _LARGE_TESTED, "test/spot": _LARGE_TESTED}
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            small = Image.open(next(photos))
            photo = small.resize(_LARGE_WH)
            if name == "test/spot":
                red, green, _ = np.asarray(small, int).T
                on_the_part = np.argwhere(red > green + 20)
                corner = rng.choice(on_the_part) * photo.width // small.width
                ImageDraw.Draw(photo).ellipse((*corner, *(corner + _SPOT - 1)), (60, 50, 40))
            photo.save(folder / name / f"{number:02}.jpg", quality=92)
