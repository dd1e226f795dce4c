"""`coach sort`, with the true labels standing in for the person: its order, and the model after."""

import json
import random
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.figures import Row, Workplace, read_json
from benchmarks.measure import coach
from benchmarks.runs import shared
from benchmarks.sort_server import SortServer
from coach_pipeline import load_model
from coach_runtime.models.image_model import ImageModel

SETS = ("visa-fryum", "ball-screw-ad", "aliens", "magnetic-tile-ad")
_PHOTOS, _FIRST, _ANSWERS = 200, 40, 60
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


def measure_groups(place: Workplace) -> Iterator[Row]:
    """Count the photos that a person must take out of the first groups, before any answer."""
    folder = place.folder / "groups"
    for name in SETS:
        truth = write_pile(folder / name, _draw(photos_of(place, name), _TENTH))
        with SortServer(folder / "home", folder / name) as server:
            server.whole_state()
            groups = server.ask("groups")
        flags = [[is_faulty(truth[photo["name"]]) for photo in group] for group in groups]
        misfits = sum(min(one.count(True), one.count(False)) for one in flags)
        by_chance = f"about {_TENTH:.0%} in random groups"
        work = f"`{name}`: photos unlike most of their group, in the first {len(groups)} groups"
        yield Row(work, f"{misfits} of {sum(map(len, groups))}", by_chance)


def measure_model(place: Workplace) -> Iterator[Row]:
    """Judge the images that are not in the pile, with the model of each home that sorting left."""
    for name in SETS[:3]:
        in_pile = set(_sorted(place, name, _TENTH).truth.values())
        remaining = [path for path in photos_of(place, name) if str(path) not in in_pile]
        folder = _folder(place, name, _TENTH)
        recipe, ours = _train_and_judge(folder, "few", "auto", remaining)
        their_recipe, theirs = _train_and_judge(folder, "all", "auto", remaining)
        work = f"`{name}`: the model after {_ANSWERS} answers, beside one with all true labels"
        yield Row(work, ours, theirs, target="Escapes within 5 points")
        if recipe != their_recipe:  # One more faulty part can change what `auto` trains.
            _, theirs = _train_and_judge(folder, "all", recipe, remaining)
            yield Row(f"{work}, of the same recipe", ours, theirs)


def _folder(place: Workplace, name: str, share: float) -> Path:
    return place.folder / "sorting" / f"{name}-{share}"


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
    folder = _folder(place, name, share)
    if not (kept := folder / "sorted.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        truth = write_pile(folder / "photos", _draw(photos_of(place, name), share))
        with SortServer(folder / "all", folder / "photos") as server:
            kept.write_text(json.dumps(asdict(_sort(server, truth, folder))))
    return Sorted(**read_json(kept))


def _sort(server: SortServer, truth: dict[str, str], folder: Path) -> Sorted:
    """Answer every photo. Leave in `few` a copy of the home in which the rest were called good."""

    def faulty(photo: Any) -> bool:
        return is_faulty(truth[photo["name"]])

    state = server.whole_state()
    shown = list[bool]()
    likely_good_after = None
    photo = state["next"][0]
    while photo:
        shown.append(faulty(photo))
        # The page shows the next photo before the answer has reached the server.
        following = next((one for one in state["next"] if one["name"] != photo["name"]), None)
        state = server.answer([photo], "defect" if shown[-1] else "good", is_in_order=True)["state"]
        if state["is_rest_likely_good"]:
            likely_good_after = likely_good_after or len(shown)
        if len(shown) == _ANSWERS and following:
            token = server.ask("rest-good", {}, count=state["waiting"])["token"]
            shutil.copytree(folder / "all", folder / "few", symlinks=True)
            server.ask("undo", {}, token=token)
        if not likely_good_after:  # Later, the order tells nothing.
            time.sleep(_SECONDS_PER_ANSWER)
        photo = following
    return Sorted(truth, shown, likely_good_after)


def _train_and_judge(
    folder: Path, home: str, recipe: str, images: Sequence[Path]
) -> tuple[str, str]:
    """Return the recipe that was trained, and its rates on the images."""
    result = coach("train", folder / "photos", f"--model={recipe}", COACH_HOME=str(folder / home))
    model = load_model(result["run_dir"])
    assert isinstance(model, ImageModel)
    verdicts = model.inspect_all(partial(model.reader.open, path) for path in images)
    passed = {path: one.verdict == "ok" for path, one in zip(images, verdicts, strict=True)}
    escapes = [passed[path] for path in images if is_faulty(path)]
    rejects = [not passed[path] for path in images if not is_faulty(path)]
    rates = f"escapes {_rate(escapes)}, false rejects {_rate(rejects)}"
    outcome = "live" if result["promoted"] else "refused"
    return result["model"], f"`{result['model']}`, {outcome}: {rates}"


def _rate(flags: Sequence[bool]) -> str:
    return f"{sum(flags) / len(flags):.1%} of {len(flags)}" if flags else "not known"
