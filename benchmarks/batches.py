"""How many images of an unseen class a review batch finds, on NEU-DET."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.figures import Row, Workplace
from benchmarks.short_runs import (
    NEU_CLASSES,
    ShortHome,
    classes_in,
    link_images,
    neu_images,
    side_by_side,
    without_class,
)

_BATCH, _UNSEEN_SHARE = 30, 0.05


def _reviewed(home: ShortHome, pool: Sequence[Path], count: int) -> list[Path]:
    folder = link_images(home.folder.with_name(f"{home.folder.name}-pool"), pool, False)
    names = home.coach("review", home.dataset.name, folder, f"--count={count}")["images"]
    by_stem = {image.stem.replace("-", "_"): image for image in pool}
    return [by_stem[name.rpartition("-")[0]] for name in names]


def measure(place: Workplace) -> Iterator[Row]:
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
