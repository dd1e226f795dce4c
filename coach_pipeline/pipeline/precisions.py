"""Scores an export's faster graphs, and keeps those that lose next to nothing."""

from dataclasses import replace
from typing import Any

from coach_pipeline.contract import files
from coach_pipeline.contract.events import Notice, Warned
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.pipeline.active_run import ActiveRun
from coach_pipeline.runtime.model import Model
from coach_pipeline.runtime.model_folder import ModelFolder
from coach_pipeline.runtime.providers import CPU
from coach_pipeline.runtime.session import NanOutput
from coach_pipeline.tasks.scores import Scores

MAX_LOSS = 0.01  # In the first score, and in the AP of masks.
Overall = dict[str, float | None]


def choose_precisions(active: ActiveRun, folder: ModelFolder) -> Manifest:
    """Each is scored on the validation split, beside fp32 on the provider that would run it.

    `active.model` is the fp32 one at the start, and the chosen one at the end.
    """
    active.manifest, hashes = folder.manifest, dict(folder.manifest.hashes)
    if not (faster := [precision for precision in folder.precisions if precision != "fp32"]):
        return folder.manifest
    own, choices = active.own_model().provider, dict[str, Any]()
    for precision in faster:
        provider, is_good = CPU if precision == "int8" else own, False
        if precision == "fp16" and own == CPU:
            active.emit(Warned(message="fp16 is left out, as there is no GPU to score it on."))
        else:
            active.emit(Notice(message=f"Scoring {precision} beside fp32."))
            device = "" if provider == own else "cpu"
            exact = (
                active.load(active.recipe, folder, "fp32", device) if device else active.own_model()
            )
            scores = {"fp32": _score(active, exact)}
            del exact  # So that the two never share a GPU's memory.
            model = active.load(active.recipe, folder, precision, device)
            scores[precision] = _score(active, model)
            if (is_good := loses_little(scores[precision], scores["fp32"])) and provider == own:
                active.model = model
            choices[provider] = {"chosen": precision if is_good else "fp32", "scores": scores}
            active.emit(Notice(message=_choice(precision, is_good, scores)))
        if not is_good:
            del hashes[files.GRAPHS[precision]]
            active.run.remove(files.GRAPHS[precision])
    return replace(folder.manifest.with_fields(precisions=choices), hashes=hashes)


def _choice(precision: str, is_good: bool, scores: dict[str, Overall]) -> str:
    first = next(iter(scores["fp32"]))
    title = first.upper().replace("SYNTHETIC_", "Synthetic ")
    figures = ", ".join(f"{name} {one.get(first) or 0:.3f}" for name, one in scores.items())
    chosen, why = "fp32", f"{precision} loses over {MAX_LOSS:g} in a score"
    if is_good:
        chosen, why = precision, f"it is faster, and loses at most {MAX_LOSS:g}"
    elif (scores["fp32"][first] or 0) <= 2 * MAX_LOSS:
        why = f"the model scores too little to show what {precision} would lose"
    return f"Chose {chosen}, as {why}. {title}: {figures}."


def loses_little(ours: Overall, exact: Overall) -> bool:
    """Where fp32 scores next to nothing, no loss could show, so nothing else is believed."""
    measured = {name: score for name, score in exact.items() if score is not None}
    is_telling = next(iter(measured.values()), 0) > 2 * MAX_LOSS
    return is_telling and all((ours.get(n) or 0) >= s - MAX_LOSS for n, s in measured.items())


def _score(active: ActiveRun, model: Model) -> Overall:
    task, valid = active.task, active.splits["valid"]
    try:
        return Scores.of(task.score(valid, active.predict(task, model, valid).predictions)).overall
    except NanOutput:
        return {"ap": None}
