"""Measures coach beside its baselines: `make bench`.

Usage: python -m benchmarks.bench DATASET FOLDER [--short] [PART]... With no part, it measures the
headline, and writes its tables into the README and docs/performance.md. Runs and figures stay in
FOLDER, where finished work is not done again. `--short` shows only that some parts work.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

from benchmarks import (
    against_anomalib,
    anomaly,
    arrangements,
    batches,
    defects,
    frames,
    headline,
    healthy_line,
    inference,
    large_log,
    large_pile,
    measuring,
    mislabelled,
    outlines,
    overlap,
    presets,
    sam3_prompts,
    serving,
    sorting,
    training,
    unknown,
)
from benchmarks.figures import Row, Workplace
from benchmarks.headline_tables import whole_table, write_tables
from benchmarks.measure import coach

PARTS: dict[str, Callable[[Workplace], Iterable[Row]]] = {
    "patchcore": against_anomalib.measure_patchcore,
    "anomaly-fast": anomaly.measure_fast,
    "large-photos": anomaly.measure_large,
    "arrangements": arrangements.measure,
    "mislabelled": mislabelled.measure,
    "sorting": sorting.measure_order,
    "outlines": outlines.measure,
    "large-pile": large_pile.measure,
    "defects": defects.measure,
    "defects-yolo": defects.measure_yolo,
    "defects-owlvit": defects.measure_owlvit,
    "defects-speed": defects.measure_speed,
    "unknown-defects": unknown.measure,
    "sizes": measuring.measure_sizes,
    "locating": measuring.measure_locating,
    "frames": frames.measure_degraded,
    "frames-clean": frames.measure_clean,
    "frames-cost": frames.measure_cost,
    "serving": serving.measure,
    "serving-junk": serving.measure_junk,
    "serving-kills": serving.measure_kills,
    "serving-install": serving.measure_install,
    "large-log": large_log.measure,
    "shadow": large_log.measure_shadow,
    "overlap": overlap.measure,
    "healthy-line": healthy_line.measure,
    "batches": batches.measure,
    "presets": presets.measure,
    "training": training.measure,
    "retraining": training.measure_retraining,
    "inference": inference.measure,
    "sam3": sam3_prompts.measure,
}
# They share two tiny models.
SHORT = "defects frames frames-clean frames-cost serving serving-junk serving-kills batches"
_ROOT = Path(__file__).parents[1]


def main(place: Workplace, wanted: list[str]) -> None:
    if unknown := set(wanted) - PARTS.keys():
        sys.exit(f"There is no part {min(unknown)}. Choose from: {', '.join(PARTS)}.")
    place.folder.mkdir(parents=True, exist_ok=True)
    os.environ["COACH_HOME"] = str(place.folder / "home")
    for model in ("compact", "anomaly", "classifier", "owlvit")[: 1 if place.is_short else None]:
        coach("fetch-base", model)
        coach("image", "build", model)
    if wanted or place.is_short:
        _measure_parts(place, wanted or SHORT.split())
    else:
        _measure_headline(place)


def _measure_parts(place: Workplace, names: list[str]) -> None:
    print("| Work | coach | Baseline | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    for name in names:
        if not (kept := place.folder / f"{name}.json").exists():
            kept.write_text(json.dumps([asdict(row) for row in PARTS[name](place)]))
        for row in json.loads(kept.read_bytes()):
            print(f"| {' | '.join(row.values())} |", flush=True)


def _measure_headline(place: Workplace) -> None:
    began = time.monotonic()
    results = list(headline.measure(place))
    (place.folder / "headline.json").write_text(json.dumps([*map(asdict, results)]))
    print(whole_table(results))
    write_tables(_ROOT, results)
    minutes = (time.monotonic() - began) / 60
    print(f"That took {minutes:.0f} minutes. The README and docs/performance.md have the figures.")


if __name__ == "__main__":
    dataset, folder, *parts = (word for word in sys.argv[1:] if word != "--short")
    main(Workplace(Path(dataset).resolve(), Path(folder).resolve(), "--short" in sys.argv), parts)
