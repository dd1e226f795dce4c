"""Parts at any angle, misplaced components and long strips, made from the shared photos."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from benchmarks.against_anomalib import compare
from benchmarks.figures import Row, Workplace
from benchmarks.runs import shared, trained
from coach_runtime.sampling import spread

Images = Iterator[tuple[str, Image.Image]]  # Each with its folder.
_PART = 211, 0, 1211, 1000  # A square around the part, in a photo of `visa-fryum`.
_PLACE = 200  # Pixels along a place in a tray.
_FILLED = (0, 1, 2, 3, 5)  # Of two rows of three places.
_STRIP_TILE_WH, _STRIP_TILES = (320, 256), 8


def measure(place: Workplace) -> Iterator[Row]:
    makers: dict[str, Callable[[Workplace, np.random.Generator], Images]] = {
        "synthetic-turned": _turned,
        "synthetic-trays": _trays,
        "synthetic-strips": _strips,
    }
    for name, make in makers.items():
        folder = place.folder / name
        if not folder.exists():
            _write(folder, make(place, np.random.default_rng(0)))
        yield from compare(place, trained(place, folder, "auto"), "AnomalyDINO")
    best = trained(place, place.folder / "synthetic-strips", "auto", "preset=best")
    yield Row("The strips with `preset=best`", f"{best.figures}; {best.cost}")


def _write(folder: Path, images: Images) -> None:
    for number, (name, image) in enumerate(images):
        (folder / name).mkdir(parents=True, exist_ok=True)
        image.save(folder / name / f"{number:03}.jpg", quality=95)


def _photos(place: Workplace, dataset: str, folders: str) -> list[Path]:
    return sorted(shared(place, dataset).glob(f"{folders}/*"))


def _faulty(place: Workplace, dataset: str) -> list[Path]:
    return [path for path in _photos(place, dataset, "test/*") if path.parent.name != "good"]


def _turned(place: Workplace, rng: np.random.Generator) -> Images:
    """Turn each photo of `visa-fryum` as on a turntable. The defects are real."""
    good = spread(_photos(place, "visa-fryum", "train/good"), 80)
    good += spread(_photos(place, "visa-fryum", "test/good"), 25)
    outside = Image.new("1", (1000, 1000), 1)
    ImageDraw.Draw(outside).ellipse((0, 0, 999, 999), 0)
    for path in (*good, *spread(_faulty(place, "visa-fryum"), 50)):
        turned = Image.open(path).crop(_PART).rotate(rng.uniform(0, 360), Image.Resampling.BICUBIC)
        turned.paste("black", mask=outside)
        yield "/".join(path.parts[-3:-1]), turned


def _trays(place: Workplace, rng: np.random.Generator) -> Images:
    """Lay good parts in five of a tray's six places. No part of a faulty tray has a defect."""
    parts = {
        split: [*map(_cut_out, _photos(place, "visa-fryum", f"{split}/good"))]
        for split in ("train", "test")
    }
    for split, count in (("train", 60), ("test", 25)):
        for _ in range(count):
            yield f"{split}/good", _tray(parts[split], _FILLED, rng)
    for number in range(15):
        others = np.delete(_FILLED, number % len(_FILLED)).tolist()
        yield "test/missing", _tray(parts["test"], others, rng)
        yield "test/misplaced", _tray(parts["test"], [*others, 4], rng)
        yield "test/extra", _tray(parts["test"], range(6), rng)


def _cut_out(path: Path) -> Image.Image:
    part = Image.open(path).crop(_PART).resize((_PLACE, _PLACE))
    red, green, _ = np.asarray(part, int).transpose(2, 0, 1)
    mask = Image.fromarray(red > green - 20).convert("L")
    part.putalpha(mask.filter(ImageFilter.GaussianBlur(1)))
    return part


def _tray(
    parts: Sequence[Image.Image], places: Sequence[int], rng: np.random.Generator
) -> Image.Image:
    grain = rng.normal(rng.uniform(50, 70), 4, (2 * _PLACE, 3 * _PLACE))
    tray = Image.fromarray(grain.astype(np.uint8)).convert("RGB")
    for number in places:
        part = parts[int(rng.integers(len(parts)))]
        part = part.rotate(rng.uniform(0, 360), Image.Resampling.BICUBIC)
        row, column = divmod(number, 3)
        across, down = rng.integers(-12, 13, 2)
        tray.paste(part, (column * _PLACE + int(across), row * _PLACE + int(down)), part)
    return tray


def _strips(place: Workplace, rng: np.random.Generator) -> Images:
    """Join eight magnetic tiles in a row. A faulty strip has one faulty tile."""
    train = _photos(place, "magnetic-tile-ad", "train/good")
    test = _photos(place, "magnetic-tile-ad", "test/good")

    def some_good(count: int) -> list[Path]:
        return [test[row] for row in rng.choice(len(test), count, replace=False)]

    for number in range(14):
        yield "train/good", _strip(train[number::14][:_STRIP_TILES], rng)
    for _ in range(20):
        yield "test/good", _strip(some_good(_STRIP_TILES), rng)
    for path in spread(_faulty(place, "magnetic-tile-ad"), 30):
        others = some_good(_STRIP_TILES - 1)
        yield f"test/{path.parent.name}", _strip([path, *others], rng)


def _strip(tiles: Sequence[Path], rng: np.random.Generator) -> Image.Image:
    pixels = [np.asarray(Image.open(path).resize(_STRIP_TILE_WH)) for path in tiles]
    return Image.fromarray(np.hstack([pixels[row] for row in rng.permutation(len(pixels))]))
