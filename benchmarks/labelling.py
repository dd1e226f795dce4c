"""Review batches against random ones, and a warm start with a new class, on NEU-DET."""

import random
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.figures import Row, Workplace
from benchmarks.short_runs import (
    NEU_CLASSES,
    ShortHome,
    classes_in,
    compact_for,
    link_images,
    neu_images,
    side_by_side,
    without_class,
)

_BATCH, _UNSEEN_SHARE = 30, 0.05
_ROUND, _ROUNDS, _SEEDS = 100, 3, 3
_SIXTH = "pitted_surface"


def _reviewed(home: ShortHome, pool: Sequence[Path], count: int) -> list[Path]:
    folder = link_images(home.folder.with_name(f"{home.folder.name}-pool"), pool, False)
    names = home.coach("review", home.dataset.name, folder, f"--count={count}")["images"]
    by_stem = {image.stem.replace("-", "_"): image for image in pool}
    return [by_stem[name.rpartition("-")[0]] for name in names]


def measure_batches(place: Workplace) -> Iterator[Row]:
    """The pool is the half of train that the model has not seen."""

    def found(name: str) -> tuple[int, float]:
        rest = neu_images(place, "train")[1::2]
        usual = [image for image in rest if name not in classes_in(image)]
        count = round(len(usual) * _UNSEEN_SHARE / (1 - _UNSEEN_SHARE))
        unseen = random.Random(0).sample([one for one in rest if one.name.startswith(name)], count)
        batch = _reviewed(without_class(place, name), [*usual, *unseen], _BATCH)
        return len(set(batch) & set(unseen)), _BATCH * count / (len(usual) + count)

    names = NEU_CLASSES[:1] if place.is_short else NEU_CLASSES
    for name, (ours, chance) in zip(names, side_by_side(found, names), strict=True):
        work = f"Images of {name}, withheld from training, in a batch of {_BATCH}"
        yield Row(work, str(ours), f"{chance:.1f} by chance", f"{ours / chance:.1f}x", "4x")


def _first_round(place: Workplace, seed: int) -> tuple[ShortHome, list[Path]]:
    folder, images = place.folder / "rounds" / str(seed), neu_images(place, "train")
    random.Random(seed).shuffle(images)
    home = ShortHome(folder / "first", folder / "neu")
    if not home.current.exists():
        link_images(home.dataset / "train", images[:_ROUND])
        for split in ("valid", "test"):
            link_images(home.dataset / split, neu_images(place, split))
    home.train("0", *compact_for(place, 3000), f"seed={seed}")
    return home, images[_ROUND:]


def _rounds(place: Workplace, seed: int, way: str) -> list[dict[str, Any]]:
    """Each round's batch gets its true labels, and the model goes on from the one before."""
    first, pool = _first_round(place, seed)
    home, settings = ShortHome(first.folder.with_name(way), first.dataset), compact_for(place, 3000)
    if not (home.folder / f"{_ROUNDS}.json").exists():
        shutil.rmtree(home.folder, ignore_errors=True)
        shutil.copytree(first.folder, home.folder, symlinks=True)
        for number in range(1, _ROUNDS + 1):
            batch = _reviewed(home, pool, _ROUND) if way == "review" else pool[:_ROUND]
            pool = [image for image in pool if image not in batch]
            export = link_images(home.folder.with_name(f"{way}-export"), batch)
            home.coach("labels", "add", home.dataset.name, export)
            home.train(str(number), *settings, f"seed={seed}", "start_from=current")
    return [home.train(str(number))["metrics"] for number in range(_ROUNDS + 1)]


def measure_rounds(place: Workplace) -> Iterator[Row]:
    side_by_side(partial(_first_round, place), range(_SEEDS))
    trials = list(product(range(_SEEDS), ("review", "random")))
    results = side_by_side(lambda trial: _rounds(place, *trial), trials)
    for number in range(_ROUNDS + 1):
        ours, theirs = ([one[number]["test_ap"] for one in results[n::2]] for n in (0, 1))
        review, chance = (
            f"{fmean(aps):.3f} ({', '.join(f'{ap:.3f}' for ap in aps)})" for aps in (ours, theirs)
        )
        work = f"AP from {_ROUND * (number + 1)} images, by review and at random, for each seed"
        yield Row(work, review, chance, f"{fmean(ours) - fmean(theirs):+.3f}")


def _add_a_class(place: Workplace, model: str) -> Row:
    """Both models are scored on the whole test split."""
    folder, whole = place.folder / "sixth-class" / model, place.dataset.parent / "neu-det"
    home, step = ShortHome(folder / "home", folder / "neu"), 1 if model == "compact" else 3
    settings = compact_for(place, 16_000) if model == "compact" else ["model=owlvit", "preset=fast"]
    for name, left_out in (("five", {_SIXTH}), ("six", set())):
        for split, each in (("train", step), ("valid", step)):
            images = neu_images(place, split)[::each]
            link_images(home.dataset / split, (i for i in images if not classes_in(i) & left_out))
        home.train(name, *settings, "start_from=current")
    before, after = (
        {row["class"]: row["ap50"] for row in result["metrics"]["per_class"]}
        for number in "12"
        for version in [home.current.with_name("versions") / number]
        for result in [home.coach("evaluate", version, whole, "--split=test")]
    )
    old = [name for name in NEU_CLASSES if name != _SIXTH]
    return Row(
        f"AP50 of each class with {model}, after {_SIXTH} is added, and before",
        ", ".join(f"{name} {after[name]:.3f}" for name in NEU_CLASSES),
        ", ".join(f"{name} {before[name]:.3f}" for name in old),
        f"the worst: {min(after[name] - before[name] for name in old):+.3f}",
        "-0.03",
    )


def measure_new_class(place: Workplace) -> Iterator[Row]:
    yield from side_by_side(partial(_add_a_class, place), ("compact", "owlvit"))
