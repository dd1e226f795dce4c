"""Drift's alarms on windows of 50 test images, and its cost in the server."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median

from PIL import Image, ImageEnhance, ImageFilter

from benchmarks.figures import Row, Workplace, timed
from benchmarks.line import Client, Server
from benchmarks.runs import shared
from benchmarks.short_runs import (
    NEU_CLASSES,
    ShortHome,
    classes_in,
    compact_for,
    neu_images,
    side_by_side,
    without_class,
)
from coach_pipeline import load_model
from coach_runtime.models.drift import DriftDetector, find_profile, measure_all
from coach_runtime.verdicts.drift import PARTS
from coach_runtime.verdicts.profile import Measured

_WINDOWS, _UNSEEN = 200, PARTS // 5
# Each set's unchanged test images, and the views that compact trains on.
_SETS = {
    "bccd": ("test/*.jpg", 1500),
    "crack-seg": ("test/images/*", 2000),
    "car-damage": ("test/*.jpg", 1000),
    "elpv-cls": ("test/*/*.png", 0),
    "magnetic-tile-ad": ("test/good/*", 0),
}
Change = Callable[[Image.Image], Image.Image]
_CHANGES: dict[str, Change] = {
    "unchanged": lambda image: image,
    "30% darker": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "blurred by 1 px": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "blurred by 2 px": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
}


class _Windows:
    def __init__(self, home: ShortHome) -> None:
        self._model = model = load_model(home.current)
        self._detector, self._chance = DriftDetector(model, find_profile(model)), random.Random(0)

    def measured(self, images: Sequence[Path], change: Change) -> list[Measured]:
        def read(path: Path) -> Image.Image:
            return change(self._model.reader.open(path))

        results = measure_all(self._model, (partial(read, path) for path in images))
        return [one for one in results if isinstance(one, Measured)]

    def alarms(self, usual: Sequence[Measured], unseen: Sequence[Measured] = ()) -> float:
        def draw(some: Sequence[Measured], count: int) -> list[Measured]:
            """With replacement only if there are too few."""
            chance = self._chance
            return (
                chance.sample(some, count) if len(some) >= count else chance.choices(some, k=count)
            )

        count = _UNSEEN if unseen else 0
        windows = ([*draw(usual, PARTS - count), *draw(unseen, count)] for _ in range(_WINDOWS))
        return fmean(bool(self._detector.compare(window).changes) for window in windows)

    def row(self, usual: Sequence[Path], unseen: Sequence[Path] = ()) -> dict[str, float]:
        measured = {name: self.measured(usual, change) for name, change in _CHANGES.items()}
        rates = {name: self.alarms(some) for name, some in measured.items()}
        if unseen:
            new = self.measured(unseen, _CHANGES["unchanged"])
            rates["a fifth unseen"] = self.alarms(measured["unchanged"], new)
        return rates


def _home_of(place: Workplace, name: str) -> ShortHome:
    home, views = ShortHome(place.folder / "drift" / name, shared(place, name)), _SETS[name][1]
    home.train("trained", *(compact_for(place, views) if views else ["model=auto"]))
    return home


def measure(place: Workplace) -> Iterator[Row]:
    withheld, sets = (NEU_CLASSES[:1], []) if place.is_short else (NEU_CLASSES, list(_SETS))
    rates, test = {}, neu_images(place, "test")
    for name, home in zip(
        withheld, side_by_side(partial(without_class, place), withheld), strict=True
    ):
        usual = [image for image in test if name not in classes_in(image)]
        unseen = [image for image in test if image.name.startswith(name)]
        rates[f"`neu-det` without {name}"] = _Windows(home).row(usual, unseen)
    for name, home in zip(sets, side_by_side(partial(_home_of, place), sets), strict=True):
        usual = sorted(home.dataset.glob(_SETS[name][0]))
        faulty = set(home.dataset.glob("test/*/*")) - set(usual) if "good" in _SETS[name][0] else ()
        rates[f"`{name}`"] = _Windows(home).row(usual, sorted(faulty))
    for name, own in rates.items():
        said = ", ".join(f"{kind} {rate:.1%}" for kind, rate in own.items())
        yield Row(f"Alarms, {name}", said, target="unchanged 2%, the others 95%")


def measure_cost(place: Workplace) -> Iterator[Row]:
    """Against the same server without a profile, so that it measures nothing. They take turns."""
    home, bare = without_class(place, NEU_CLASSES[0]), place.folder / "drift-cost" / "bare"
    homes = [home] if place.is_short else [home, _home_of(place, "bccd")]
    for home, images in zip(homes, ("neu-det/test/*.jpg", "bccd/test/*.jpg"), strict=False):
        if not (model := bare / home.dataset.name).exists():
            home.coach("models", "export", home.dataset.name, "--out", model)
            for name in ("profile.npz", "version.json"):
                (model / name).unlink()
        bodies = [path.read_bytes() for path in sorted(place.dataset.parent.glob(images))]
        with (
            Server(model.with_name("watching"), home.current) as watching,
            Server(model.with_name("not-watching"), model) as plain,
        ):
            clients = Client(watching.port), Client(plain.port)
            pairs = [
                [
                    timed(partial(client.ask, "/inspect", bodies[n % len(bodies)]))
                    for client in clients
                ]
                for n in range(place.scaled(1000))
            ]
        ours, theirs = (1000 * median(times) for times in zip(*pairs, strict=True))
        work = f"One part of `{images.partition('/')[0]}` in the server, with drift and without"
        yield Row(work, f"{ours:.1f} ms", f"{theirs:.1f} ms", f"{ours / theirs - 1:+.1%}", "5%")
