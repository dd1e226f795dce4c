"""Escapes, false rejects and milliseconds for each starting point, beside anomalib."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import against_anomalib, latency, sorting
from benchmarks.figures import Workplace
from benchmarks.runs import GOOD_PART_SETS, HeldOut, Trained, shared, train_in, trained
from coach_pipeline import load_model
from coach_runtime.models.image_model import ImageModel
from coach_runtime.sampling import spread

BASELINE = "AnomalyDINO"
_WITH_KINDS = ("visa-fryum", "magnetic-tile-ad")
_PILES = ("visa-fryum", "ball-screw-ad")
_SHOWN, _KINDS = 8, 3
_GOOD_OUTSIDE_A_PILE = 100  # At most, to judge its model on.
_TIMED_IMAGES = 4


@dataclass(frozen=True)
class Result:
    start: str
    dataset: str
    model: str
    promoted: bool
    minutes: float
    peak_gb: float
    faulty: int
    good: int
    escapes: float
    false_rejects: float
    milliseconds: float
    baseline_escapes: float  # Where it rejects as many good parts as coach does.
    baseline_milliseconds: float


def measure(place: Workplace) -> Iterator[Result]:
    for name in _PILES:
        yield _from_a_pile(place, name)
    for name in GOOD_PART_SETS:
        yield _from_a_folder(place, "Good parts only", name, shared(place, name))
    for name in _WITH_KINDS:
        yield _from_a_folder(
            place, f"Good parts and {_SHOWN} faulty", name, _with_faulty(place, name)
        )
    yield _from_a_folder(place, "Sorted folders", "elpv-cls", shared(place, "elpv-cls"))
    yield _from_a_folder(place, "Outlined defects", "ball-screw", shared(place, "ball-screw"))


def _from_a_folder(place: Workplace, start: str, name: str, folder: Path) -> Result:
    run = trained(place, folder, "auto")
    rates = run.result["escapes"], run.result["false_rejects"]
    return _beside_the_baseline(place, start, name, run, run.test_parts(), rates)


def _from_a_pile(place: Workplace, name: str) -> Result:
    """Train on a person's first answers, and judge the images that are not in the pile."""
    home, pile, others = sorting.answer_the_first(place, name)
    run = train_in(home, pile, "auto")
    good = [path for path in others if not sorting.is_faulty(path)]
    parts = HeldOut(spread(good, _GOOD_OUTSIDE_A_PILE), [*filter(sorting.is_faulty, others)])
    model = load_model(run.run)
    assert isinstance(model, ImageModel)

    def share_passed(paths: Sequence[Path]) -> float:
        verdicts = model.inspect_all(partial(model.reader.open, path) for path in paths)
        return sum(one.verdict == "ok" for one in verdicts) / len(paths)

    rates = share_passed(parts.faulty), 1 - share_passed(parts.good)
    start = f"No labels, and {sorting.ANSWERS} key presses"
    return _beside_the_baseline(place, start, name, run, parts, rates)


def _with_faulty(place: Workplace, name: str) -> Path:
    """Return a dataset of links, in which a few of test's faulty images are in train, unmasked."""
    source = shared(place, name).resolve()
    chance = random.Random(0)
    kinds = sorted(path for path in source.glob("test/*") if path.name != "good")
    of_kinds = [path for kind in chance.sample(kinds, _KINDS) for path in sorted(kind.iterdir())]
    shown = chance.sample(of_kinds, _SHOWN)
    folder = place.folder / "few-faulty" / f"{name}-and-{_SHOWN}"
    for path in source.glob("t*/*/*") if not folder.exists() else ():
        split = "train" if path in shown else path.parts[-3]
        link = folder / split / path.parent.name / path.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return folder


def _beside_the_baseline(
    place: Workplace,
    start: str,
    name: str,
    run: Trained,
    parts: HeldOut,
    rates: tuple[float, float],
) -> Result:
    escapes, false_rejects = rates
    baseline = against_anomalib.fit(place, BASELINE, run, parts)
    ways = {"coach": load_model(run.run).inspect, BASELINE: latency.bare_graph(baseline.graph)}
    times = latency.milliseconds(ways, spread([*parts.good, *parts.faulty], _TIMED_IMAGES))
    return Result(
        start=start,
        dataset=name,
        model=run.result["model"],
        promoted=run.result["promoted"],
        minutes=run.result["seconds"] / 60,
        peak_gb=run.result["peak_gb"],
        faulty=len(parts.faulty),
        good=len(parts.good),
        escapes=escapes,
        false_rejects=false_rejects,
        milliseconds=median(times["coach"]),
        baseline_escapes=baseline.escapes(false_rejects),
        baseline_milliseconds=median(times[BASELINE]),
    )
