"""The main job with default settings and a cold cache, beside the untuned model.

Usage: python -m benchmarks.main_job DATASET. Scores are pycocotools' own, from the dataset's files.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.measure import coach, measured
from coach_pipeline import OwlVit
from coach_pipeline.evaluation.listening import Answers, Listening


def score(split: Path, results: list[dict[str, Any]]) -> str:
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(split / "_annotations.coco.json")
        for annotation in truth.dataset["annotations"]:
            annotation["id"] += 1  # pycocotools takes a match with id 0 for a miss.
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return f"AP {evaluation.stats[0]:.4f}, AP50 {evaluation.stats[1]:.4f}"


def report(title: str, run: Path, dataset: Path) -> None:
    metrics, manifest, predictions = (
        json.loads((run / f"{name}.json").read_bytes())
        for name in ("metrics", "model", "predictions")
    )
    print(f"{title}\n  valid, metrics.json: AP {metrics['ap']:.4f}, AP50 {metrics['ap50']:.4f}")
    print(f"  valid, pycocotools:  {score(dataset / 'valid', predictions)}")
    if (test := dataset / "test").is_dir():
        images = json.loads((test / "_annotations.coco.json").read_bytes())["images"]
        found = OwlVit.load(run).infer_batch(
            [test / i["file_name"] for i in images], min_confidence=0
        )
        results = [
            r for image, one in zip(images, found, strict=True) for r in one.to_coco(image["id"])
        ]
        print(f"  test, pycocotools:   {score(test, results)}")
    print(f"  against PyTorch:     {manifest['parity']}", flush=True)


def main(dataset: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("COACH_HOME", scratch)
        coach("fetch-base", "owlvit")
        coach("image", "build", "owlvit")
        command = ["train", str(dataset), "--model=owlvit", "--set=runner=podman"]
        with measured() as cost:
            tuned = coach(*command)
        report(f"Tuned: {cost}", Path(tuned["run_dir"]), dataset)
        print(f"Run: {tuned['run_dir']}", *tuned["metrics"]["comparison"], sep="\n  ")
        print(f"  {tuned['metrics']['verdict']}", *tuned["metrics"]["per_class"], sep="\n  ")
        answers = Answers.read(Path(tuned["run_dir"], "unrelated.json"))
        print(Listening(answers, min(row["threshold"] for row in tuned["metrics"]["per_class"])))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
