"""What faulty images do to `anomaly` when they are filed among the good ones."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.figures import Row, Workplace, read_json
from benchmarks.measure import coach
from benchmarks.runs import GOOD_PART_SETS, Trained, describe_rates, shared, trained
from coach_pipeline import load_model
from coach_pipeline.tasks.inspection.anomaly import ANOMALY
from coach_runtime.sampling import spread

_FEW, _MANY = 0.05, 0.25  # The faulty images' share of those that are filed as good.


def _rates(run: Path, without: Collection[Path]) -> tuple[float, float]:
    """Return the escapes and false rejects on test, less those images."""
    model = load_model(run)
    test = ANOMALY.read_splits(run / "dataset.json")["test"]
    parts = ANOMALY.parts(model, test, read_json(run / "test_predictions.json"))
    parts = parts.without([sample for sample in test.samples if Path(sample.path) in without])
    mistakes = parts.verdicts(model.operating_point).mistakes()
    return mistakes["escapes"].rate or 0, mistakes["false_rejects"].rate or 0


def _mislabelled(place: Workplace, clean: Trained, share: float) -> tuple[Path, list[Path]]:
    """Move an even spread of test's faulty images among the good ones. Return the set, and them."""
    source = shared(place, clean.name)
    good = sorted(source.glob("train/good/*"))
    faulty = sorted(set(source.glob("test/*/*")) - set(source.glob("test/good/*")))
    moved = spread(faulty, round(len(good) * share / (1 - share)))
    folder = place.folder / "mislabelled" / f"{clean.name}-{100 * share:.0f}"
    for path in (*good, *source.glob("test/*/*")) if not folder.exists() else ():
        link = folder / path.relative_to(source)
        if path in moved:
            link = folder / "train/good" / f"was-{path.parent.name}-{path.name}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return folder, [path.resolve() for path in moved]


def measure(place: Workplace) -> Iterator[Row]:
    """The baseline is the model of the clean set, on the test images that are left."""
    rises = []
    for name, share in (*((name, _FEW) for name in GOOD_PART_SETS), (GOOD_PART_SETS[0], _MANY)):
        clean = trained(place, shared(place, name), "auto")
        folder, moved = _mislabelled(place, clean, share)
        if not (kept := folder.with_suffix(".json")).exists():
            # In the same home, whose cache has the features.
            kept.write_text(json.dumps(coach("train", folder, COACH_HOME=str(clean.home))))
        result, before = read_json(kept), _rates(clean.run, moved)
        named = [row["looks_faulty"] for row in result["metrics"].get("left_out", [])]
        found = sum("/was-" in file for file in named)
        rise = result["escapes"] - before[0]
        rises += [rise] * (share == _FEW)
        rates = describe_rates(result["escapes"], result["false_rejects"])
        yield Row(
            f"`{name}`, {share:.0%} faulty",
            f"{rates}; named {found} of {len(moved)}, "
            f"and {len(named) - found} good; {'promoted' if result['promoted'] else 'refused'}",
            describe_rates(*before),
            f"{100 * rise:+.1f} points",
        )
    yield Row(f"The mean rise at {_FEW:.0%}", f"{100 * fmean(rises):+.1f} points", target="+5")
