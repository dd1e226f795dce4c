"""Scores a detector's faster graphs, and keeps those that lose next to nothing."""

from collections.abc import Generator
from pathlib import Path

from coach_pipeline.contract import files
from coach_pipeline.contract.events import Event, Notice, Warned
from coach_pipeline.contract.manifest import Manifest, PrecisionChoice
from coach_pipeline.runtime.engine import Engine, NanOutput
from coach_pipeline.runtime.providers import CPU
from coach_pipeline.tasks.detection.metrics import score_detections
from coach_pipeline.tasks.detection.scoring import detect, results_of
from coach_pipeline.vision.labels import LabelledImages

MAX_LOSS = 0.01  # In AP, of boxes and of masks.
Scores = dict[str, float | None]


def choose_precisions(
    run_dir: Path, manifest: Manifest, device: str
) -> Generator[Event, None, Manifest]:
    """Each is scored on the validation split, beside fp32 on the provider that would run it."""
    dataset, choices = LabelledImages.read(run_dir / files.DATASET), {}
    hashes = dict(manifest.hashes)
    for precision, name in files.VARIANTS.items():
        if name not in hashes:
            continue
        where, is_good = "cpu" if precision == "int8" else device, False
        exact = Engine(run_dir, manifest, where, "fp32")
        if (provider := exact.session.provider) == CPU and precision == "fp16":
            yield Warned(message="fp16 is left out, as there is no GPU to score it on.")
        else:
            yield Notice(message=f"Scoring {precision} beside fp32.")
            scores = {"fp32": _score(exact, dataset)}
            del exact  # So that the two never share the device's memory.
            scores[precision] = _score(Engine(run_dir, manifest, where, precision), dataset)
            is_good = loses_little(scores[precision], scores["fp32"])
            choices[provider] = PrecisionChoice(
                chosen=precision if is_good else "fp32", scores=scores
            )
            figures = ", ".join(f"{p} {s.get('ap') or 0:.3f}" for p, s in scores.items())
            yield Notice(message=f"Chose {choices[provider].chosen}. AP: {figures}.")
        if not is_good:
            del hashes[name]
            (run_dir / name).unlink()
    precisions = {provider: choice.model_dump() for provider, choice in choices.items()}
    return manifest.model_copy(update={"hashes": hashes, "precisions": precisions})


def loses_little(ours: Scores, exact: Scores) -> bool:
    """Where fp32 scores next to nothing, no loss could show, so nothing else is believed."""
    measured = {name: score for name, score in exact.items() if score is not None}
    is_telling = measured.get("ap", 0) > 2 * MAX_LOSS
    return is_telling and all((ours.get(n) or 0) >= s - MAX_LOSS for n, s in measured.items())


def _score(engine: Engine, dataset: LabelledImages) -> Scores:
    valid = dataset.splits["valid"]
    try:
        results = results_of(detect(engine, dataset.classes, valid))
    except NanOutput:
        return {"ap": None}
    values = score_detections(dataset.classes, valid, results, engine.description.masks).values
    return {
        name: value if isinstance(value := values[name], float) else None
        for name in ("ap", "mask_ap")
        if name in values
    }
