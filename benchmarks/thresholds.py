"""The default threshold from good parts alone, and with faulty images among them."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.figures import Row, Workplace, read_json
from benchmarks.measure import coach
from benchmarks.runs import Trained, shared, trained
from coach_pipeline import load_model
from coach_pipeline.tasks.inspection.anomaly import ANOMALY
from coach_pipeline.tasks.labelled_parts import LabelledParts
from coach_pipeline.tasks.scores import auroc
from coach_runtime.sampling import spread
from coach_runtime.verdicts.operating_point import OperatingPoint

SETS = ("visa-fryum", "aliens", "magnetic-tile-ad", "ball-screw-ad")
_FEW, _MANY = 0.05, 0.25  # The faulty images' share of those that are filed as good.


def parts_on_test(
    run: Path, without: Collection[Path] = ()
) -> tuple[LabelledParts, OperatingPoint]:
    """Return the run's predictions for test, and its operating point."""
    model = load_model(run)
    test = ANOMALY.read_splits(run / "dataset.json")["test"]
    parts = ANOMALY.parts(model, test, read_json(run / "test_predictions.json"))
    left_out = [sample for sample in test.samples if Path(sample.path) in without]
    return parts.without(left_out), model.operating_point


def _rates(run: Path, without: Collection[Path] = ()) -> tuple[float, float]:
    """Return the escapes and false rejects on test, at the model's own operating point."""
    parts, point = parts_on_test(run, without)
    mistakes = parts.verdicts(point).mistakes()
    return mistakes["escapes"].rate or 0, mistakes["false_rejects"].rate or 0


def figures(run: Trained) -> str:
    """Describe a run's AUROC and two rates on test."""
    rates = _said(run.result["escapes"], run.result["false_rejects"])
    return f"AUROC {run.result['metrics']['test_auroc']:.3f}, {rates}"


def _on_the_other_half(dataset: Path, run: Path) -> str:
    """Describe the half of each kind of faulty image that designs were not compared on."""
    kinds = (path for path in dataset.resolve().glob("test/*") if path.name != "good")
    parts, point = parts_on_test(run, [one for k in kinds for one in sorted(k.iterdir())[::2]])
    scores = parts.scores(point)
    area = auroc(scores[~parts.is_faulty], scores[parts.is_faulty]).value
    return f"AUROC {area:.3f}, escapes {parts.verdicts(point).mistakes()['escapes'].rate:.1%}"


def _said(escapes: float, false_rejects: float) -> str:
    return f"escapes {escapes:.1%}, false rejects {false_rejects:.1%}"


def measure(place: Workplace) -> Iterator[Row]:
    rates = []
    for name in SETS:
        run = trained(place, shared(place, name), "auto")
        metrics = run.result["metrics"]
        rates.append((run.result["escapes"], run.result["false_rejects"]))
        left_out = len(metrics.get("left_out", []))
        promised = f"false rejects at most {metrics['expected_false_rejects_high']:.1%}"
        yield Row(f"`{name}`", f"{figures(run)}, {left_out} left out; {run.cost}", target=promised)
        yield Row(
            "On the other half of the faulty images",
            _on_the_other_half(shared(place, name), run.run),
        )
    yield Row("The mean", _said(*map(fmean, zip(*rates, strict=True))), target="18%, 8%")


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


def measure_mislabelled(place: Workplace) -> Iterator[Row]:
    """The baseline is the model of the clean set, on the test images that are left."""
    rises = []
    for name, share in (*((name, _FEW) for name in SETS), (SETS[0], _MANY)):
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
        yield Row(
            f"`{name}`, {share:.0%} faulty",
            f"{_said(result['escapes'], result['false_rejects'])}; named {found} of {len(moved)}, "
            f"and {len(named) - found} good; {'promoted' if result['promoted'] else 'refused'}",
            _said(*before),
            f"{100 * rise:+.1f} points",
        )
    yield Row(f"The mean rise at {_FEW:.0%}", f"{100 * fmean(rises):+.1f} points", target="+5")
