"""`coach sort`, with the true labels standing in for the person."""

import json
import random
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.figures import Row, Workplace, read_json
from benchmarks.runs import shared
from benchmarks.sort_server import SortServer

SETS = ("visa-fryum", "ball-screw-ad", "aliens", "magnetic-tile-ad")
ANSWERS = 60  # For the headline.
_PHOTOS, _FIRST = 200, 40
_TENTH, _QUARTER = 0.1, 0.25
_SECONDS_PER_ANSWER = 0.3  # A very quick person's.


@dataclass(frozen=True)
class Sorted:
    truth: dict[str, str]  # Each photo's own path, by its name in the pile.
    shown: list[bool]  # Whether each was faulty, in the order of the page.
    likely_good_after: int | None  # So many answers.


def is_faulty(path: Path | str) -> bool:
    return Path(path).parent.name != "good"


def photos_of(place: Workplace, name: str) -> list[Path]:
    root = shared(place, name)
    return sorted([*root.glob("train/*/*"), *root.glob("test/*/*")])


def write_pile(folder: Path, photos: Sequence[Path]) -> dict[str, str]:
    """Link the photos under names that say nothing. Return each one's path, by that name."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    truth = {f"{number:04}{path.suffix}": str(path) for number, path in enumerate(photos)}
    for name, path in truth.items():
        (folder / name).symlink_to(path)
    return truth


def measure_order(place: Workplace) -> Iterator[Row]:
    for name in SETS:
        for share in (_TENTH, _QUARTER):
            done = _sorted(place, name, share)
            total = len(done.truth)
            faulty = sum(map(is_faulty, done.truth.values()))
            work = f"`{name}`: {total} photos, {faulty} faulty"
            for count in dict.fromkeys([_FIRST, 2 * faulty]):
                found = sum(done.shown[:count])
                by_chance = f"{min(count / total, 1):.0%} in a random order"
                is_the_target = (name, share, count) == (SETS[0], _TENTH, _FIRST)
                yield Row(
                    f"{work}. Found among the first {count}",
                    f"{found} ({found / faulty:.0%})",
                    by_chance,
                    target="90%" if is_the_target else "",
                )
            after = done.likely_good_after
            said = after and f"after {after}, with {faulty - sum(done.shown[:after])} faulty left"
            yield Row(f"{work}. The rest are very likely good", said or "never said")


def answer_the_first(place: Workplace, name: str) -> tuple[Path, Path, list[Path]]:
    """Answer a pile's first photos, and call the rest good.

    Return the home, the pile, and the set's photos that are not in the pile.
    """
    folder = place.folder / "piles" / name
    photos = [path.resolve() for path in photos_of(place, name)]
    drawn = _draw(list(photos), _TENTH)
    if not (folder / "answered").exists():
        shutil.rmtree(folder, ignore_errors=True)
        truth = write_pile(folder / "photos", drawn)
        with SortServer(folder / "home", folder / "photos") as server:
            _sort(server, truth, ANSWERS)
            server.ask("rest-good", {}, count=server.whole_state()["waiting"])
        (folder / "answered").touch()
    return folder / "home", folder / "photos", [path for path in photos if path not in drawn]


def _draw(photos: list[Path], share: float) -> list[Path]:
    """Draw 200 photos, or as many as the good ones allow, with that share of faulty ones."""
    random.Random(0).shuffle(photos)
    good = [path for path in photos if not is_faulty(path)]
    total = min(_PHOTOS, int(len(good) / (1 - share)))
    faulty = list(filter(is_faulty, photos))[: round(share * total)]
    drawn = [*faulty, *good[: total - len(faulty)]]
    random.Random(1).shuffle(drawn)
    return drawn


def _sorted(place: Workplace, name: str, share: float) -> Sorted:
    folder = place.folder / "sorting" / f"{name}-{share}"
    if not (kept := folder / "sorted.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        truth = write_pile(folder / "photos", _draw(photos_of(place, name), share))
        with SortServer(folder / "home", folder / "photos") as server:
            kept.write_text(json.dumps(asdict(_sort(server, truth, len(truth)))))
    return Sorted(**read_json(kept))


def _sort(server: SortServer, truth: dict[str, str], count: int) -> Sorted:
    """Answer so many photos, in the page's order."""

    def faulty(photo: Any) -> bool:
        return is_faulty(truth[photo["name"]])

    state = server.whole_state()
    shown = list[bool]()
    likely_good_after = None
    photo = state["next"][0]
    while photo and len(shown) < count:
        shown.append(faulty(photo))
        # The page shows the next photo before the answer has reached the server.
        following = next((one for one in state["next"] if one["name"] != photo["name"]), None)
        state = server.answer([photo], "defect" if shown[-1] else "good", is_in_order=True)["state"]
        if state["is_rest_likely_good"]:
            likely_good_after = likely_good_after or len(shown)
        if not likely_good_after:  # Later, the order tells nothing.
            time.sleep(_SECONDS_PER_ANSWER)
        photo = following
    return Sorted(truth, shown, likely_good_after)
