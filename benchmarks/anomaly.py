"""`anomaly`'s speed and presets, what a few faulty parts teach it, and large photos and sets."""

import json
import os
import random
import subprocess
import sys
from collections.abc import Collection, Iterator
from itertools import product
from pathlib import Path
from statistics import fmean, median

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from benchmarks import latency
from benchmarks.figures import Row, Workplace, read_json, spread
from benchmarks.measure import coach
from benchmarks.overhead import source_of
from benchmarks.runs import shared, trained
from benchmarks.thresholds import SETS, figures, parts_on_test
from coach_pipeline import load_model

EARLIER = "34e19a4"  # The last commit with one plain memory bank.
_TIMED_IMAGES = 4
_SHOWN, _KINDS, _DRAWS = 8, 3, 3
_WITH_KINDS = ("visa-fryum", "magnetic-tile-ad")
_LARGE_WH, _SPOT = (6120, 4080), 12
_LARGE_GOOD, _LARGE_TESTED = 24, 10
_COPIES = 10


def measure_presets(place: Workplace) -> Iterator[Row]:
    """Time each set's own model beside the earlier design's, whose time is the same for any set."""
    earlier = load_model(_earlier_run(place))
    for name in SETS:
        dataset = shared(place, name)
        runs = {
            "balanced": trained(place, dataset, "auto"),
            "fast": trained(place, dataset, "auto", "preset=fast"),
        }
        models = {preset: load_model(one.run) for preset, one in runs.items()}
        ways = {preset: model.inspect for preset, model in models.items()}
        images = sorted(dataset.glob("test/good/*"))[:_TIMED_IMAGES]
        times = latency.milliseconds(ways | {EARLIER: earlier.inspect}, images)
        for preset, target in (("balanced", "1x"), ("fast", "5x")):
            time = f"{median(times[preset]):.0f} ms in {models[preset].precision}"
            yield Row(
                f"`{name}`, {preset}",
                f"{time}; {figures(runs[preset])}",
                f"{median(times[EARLIER]):.0f} ms in {earlier.precision}",
                spread(times[EARLIER], times[preset]),
                target,
            )


def _earlier_run(place: Workplace) -> Path:
    home = place.folder / "homes" / EARLIER
    if not (home / "result.json").exists():
        variables = {"COACH_HOME": str(home), "PYTHONPATH": str(source_of(place.folder, EARLIER))}
        command = [sys.executable, "-P", "-m", "coach_pipeline", "train", "--set=runner=local"]
        command += [str(shared(place, "aliens")), "--json"]
        output = subprocess.check_output(command, env=os.environ | variables)
        (home / "result.json").write_bytes(output)
    return Path(read_json(home / "result.json")["run_dir"])


def measure_few_faulty(place: Workplace) -> Iterator[Row]:
    """Move eight faulty images from test to train. The baseline has seen none."""
    for name in _WITH_KINDS:
        clean = trained(place, shared(place, name), "auto")
        rates = []
        for draw in range(_DRAWS):
            folder, shown = _with_faulty(place, name, draw)
            kept = folder.with_suffix(".json")
            if not kept.exists():  # In the same home, whose cache has the features.
                kept.write_text(json.dumps(coach("train", folder, COACH_HOME=str(clean.home))))
            runs = Path(read_json(kept)["run_dir"]), clean.run
            rates.append([_rates_by_kind(run, shown) for run in runs])
        taught, untaught = np.mean(rates, axis=0)
        names = "escapes of the kinds shown", "escapes of other kinds", "false rejects"
        targets = "half", "no higher", "8%"
        for title, ours, theirs, target in zip(names, taught, untaught, targets, strict=True):
            yield Row(f"`{name}`: {title}", f"{ours:.1%}", f"{theirs:.1%}", target=target)


def _with_faulty(place: Workplace, name: str, draw: int) -> tuple[Path, list[Path]]:
    """Return a dataset of links with no masks, and the faulty images that it has in train."""
    source = shared(place, name).resolve()
    chance = random.Random(draw)
    kinds = sorted(path for path in source.glob("test/*") if path.name != "good")
    of_kinds = [path for kind in chance.sample(kinds, _KINDS) for path in sorted(kind.iterdir())]
    shown = chance.sample(of_kinds, _SHOWN)
    folder = place.folder / "few-faulty" / f"{name}-{draw}"
    for path in source.glob("t*/*/*") if not folder.exists() else ():
        split = "train" if path in shown else path.parts[-3]
        link = folder / split / path.parent.name / path.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return folder, shown


def _rates_by_kind(run: Path, shown: Collection[Path]) -> list[float]:
    """Return the escapes of the kinds shown and of the others, and the false rejects."""
    parts, point = parts_on_test(run, without=shown)
    is_rejected = parts.verdicts(point).is_rejected
    kinds = {path.parent for path in shown}
    is_shown = np.array([Path(sample.path).parent in kinds for sample in parts.samples])
    is_other = parts.is_faulty & ~is_shown
    wrong = ~is_rejected[is_shown], ~is_rejected[is_other], is_rejected[~parts.is_faulty]
    return [*map(fmean, wrong)]


def measure_large(place: Workplace) -> Iterator[Row]:
    """Enlarge `visa-fryum`'s good photos, and draw a synthetic dark spot on some."""
    folder = place.folder / "large"
    if not folder.exists():
        _write_large(shared(place, "visa-fryum"), folder)
    run = trained(place, folder, "auto")
    yield Row(f"25 megapixels, with a spot of {_SPOT} pixels", f"{figures(run)}; {run.cost}")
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


def measure_scaling(place: Workplace) -> Iterator[Row]:
    """Train on ten times `visa-fryum`'s good photos: synthetic copies, each zoomed a little."""
    source = shared(place, "visa-fryum")
    folder = place.folder / "many"
    if not folder.exists():
        (folder / "train/good").mkdir(parents=True)
        (folder / "test").symlink_to(source / "test")
        for path, copy in product(source.glob("train/good/*"), range(_COPIES)):
            photo = Image.open(path)
            zoomed = ImageOps.crop(photo, 3 * copy).resize(photo.size)
            zoomed.save(folder / "train/good" / f"{path.stem}-{copy}.jpg", quality=92)
    many, few = (trained(place, one, "auto") for one in (folder, source))
    ratio = many.result["peak_gb"] / few.result["peak_gb"]
    yield Row("Ten times the photos", many.cost, few.cost, f"{ratio:.2f}x the memory", "2x")
