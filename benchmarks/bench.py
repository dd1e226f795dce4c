"""Times coach beside its baselines: `make bench`.

Usage: python -m benchmarks.bench DATASET FOLDER [--short] [PART]... Runs and figures stay in
FOLDER, where a finished part is not run again. `--short` shows only that the parts work.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks import (
    against_anomalib,
    anomaly,
    arrangements,
    defects,
    drift,
    frames,
    healthy_line,
    inference,
    inspection,
    labelling,
    large_log,
    large_pile,
    measuring,
    outlines,
    overhead,
    overlap,
    presets,
    sam3_prompts,
    serving,
    sorting,
    startup,
    sweep,
    thresholds,
    tiling,
    training,
    unknown,
)
from benchmarks.figures import Row, Workplace
from benchmarks.measure import coach

PARTS: dict[str, Callable[[Workplace], Iterable[Row]]] = {
    "defects": defects.measure,
    "defects-best": defects.measure_best,
    "defects-owlvit": defects.measure_owlvit,
    "defects-yolo": defects.measure_yolo,
    "defects-speed": defects.measure_speed,
    "defects-memory": defects.measure_memory,
    "sizes": measuring.measure_sizes,
    "locating": measuring.measure_locating,
    "inspection": inspection.measure,
    "thresholds": thresholds.measure,
    "mislabelled": thresholds.measure_mislabelled,
    "anomaly-presets": anomaly.measure_presets,
    "few-faulty": anomaly.measure_few_faulty,
    "large-photos": anomaly.measure_large,
    "unknown-defects": unknown.measure,
    "sorting": sorting.measure_order,
    "groups": sorting.measure_groups,
    "sorted-model": sorting.measure_model,
    "outlines": outlines.measure,
    "large-pile": large_pile.measure,
    "frames": frames.measure_degraded,
    "frames-clean": frames.measure_clean,
    "frames-cost": frames.measure_cost,
    "anomaly-dino": partial(against_anomalib.measure, "AnomalyDINO"),
    "patchcore": partial(against_anomalib.measure, "Patchcore"),
    "arrangements": arrangements.measure,
    "anomaly-scaling": anomaly.measure_scaling,
    "serving": serving.measure,
    "serving-junk": serving.measure_junk,
    "serving-kills": serving.measure_kills,
    "serving-install": serving.measure_install,
    "large-log": large_log.measure,
    "shadow": large_log.measure_shadow,
    "drift": drift.measure,
    "healthy-line": healthy_line.measure,
    "drift-cost": drift.measure_cost,
    "batches": labelling.measure_batches,
    "rounds": labelling.measure_rounds,
    "new-class": labelling.measure_new_class,
    "presets": presets.measure,
    "overhead": overhead.measure,
    "retraining": training.measure_retraining,
    "inference": inference.measure,
    "overlap": overlap.measure,
    "scaling": inference.measure_scaling,
    "tiling": tiling.measure,
    "training": training.measure,
    "sweep": sweep.measure,
    "yolo": presets.measure_yolo,
    "sam3": sam3_prompts.measure,
    "startup": startup.measure,
}
# They share two tiny models.
SHORT = (
    "defects frames frames-clean frames-cost serving serving-junk serving-kills drift drift-cost "
    "batches startup"
)


def main(place: Workplace, wanted: list[str]) -> None:
    if unknown := set(wanted) - PARTS.keys():
        sys.exit(f"There is no part {min(unknown)}. Choose from: {', '.join(PARTS)}.")
    place.folder.mkdir(parents=True, exist_ok=True)
    os.environ["COACH_HOME"] = str(place.folder / "home")
    for model in ("compact", "anomaly", "classifier", "owlvit")[: 1 if place.is_short else None]:
        coach("fetch-base", model)
        coach("image", "build", model)
    print("| Work | coach | Baseline | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    for name in wanted or (SHORT.split() if place.is_short else PARTS):
        if not (kept := place.folder / f"{name}.json").exists():
            kept.write_text(json.dumps([asdict(row) for row in PARTS[name](place)]))
        for row in json.loads(kept.read_bytes()):
            print(f"| {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    dataset, folder, *parts = (word for word in sys.argv[1:] if word != "--short")
    main(Workplace(Path(dataset).resolve(), Path(folder).resolve(), "--short" in sys.argv), parts)
