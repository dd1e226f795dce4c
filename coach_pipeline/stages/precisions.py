"""Keeps an export's other graphs only if they are faster, score as well, and judge alike."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from coach_pipeline.contract.events import Notice, Warned
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.tasks.image_task import ImageTask
from coach_pipeline.tasks.scores import Scores
from coach_runtime import files
from coach_runtime.models.backend import CPU, NanOutput
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.manifest import Manifest
from coach_runtime.models.model import Model
from coach_runtime.verdicts.operating_point import OperatingPoint, Prediction, decide

MAX_LOSS = 0.01  # In the first score, and in the AP of masks.
_MAX_TIME = 0.95  # Of fp32's, for a graph to count as faster.
_TIMED_CALLS, _TIMED_SECONDS = 7, 2
Overall = dict[str, float | None]


@dataclass(frozen=True)
class _Trial:
    """One graph on the validation split."""

    scores: Overall
    seconds: float  # For one example.


def choose_precisions(active: ActiveRun, folder: ModelFolder) -> Manifest:
    """Try each beside fp32, on the provider that would run it.

    `active.model` is the fp32 one at the start, and the chosen one at the end.
    """
    active.manifest = manifest = folder.manifest
    faster = [precision for precision in folder.precisions if precision != "fp32"]
    if not faster:
        return manifest
    own = active.own_model().provider
    choices: dict[str, Any] = {}
    for precision in faster:
        provider = CPU if precision == "int8" else own
        if precision == "fp16" and own == CPU:
            active.emit(Warned(message="fp16 is left out, as there is no GPU to score it on."))
        else:
            choices[provider] = _choose(active, folder, precision, provider, provider == own)
        if choices.get(provider, {}).get("chosen") != precision:
            manifest = without_graph(manifest, precision)
            active.run.remove(files.GRAPHS[precision])
    return manifest.with_fields(precisions=choices)


def _choose(
    active: ActiveRun, folder: ModelFolder, precision: str, provider: str, is_own: bool
) -> dict[str, Any]:
    """Choose between that precision and fp32. `is_own` says that the run uses this provider."""
    active.emit(Notice(message=f"Scoring {precision} beside fp32."))
    device = "" if is_own else "cpu"
    model = active.own_model() if is_own else active.load(active.recipe, folder, "fp32", device)
    exact = _try(active, model, provider)
    del model  # So that the two never share a GPU's memory.
    model = active.load(active.recipe, folder, precision, device)
    ours = _try(active, model, provider)
    objection = _objection(precision, ours, exact)
    if is_own and not objection:
        active.model = model
    active.emit(Notice(message=_explain(precision, objection, ours, exact)))
    scores = {"fp32": exact.scores, precision: ours.scores}
    return {"chosen": "fp32" if objection else precision, "scores": scores}


def disagreeing_graphs(active: ActiveRun, point: OperatingPoint) -> Iterator[str]:
    """Yield each chosen graph that gives a part of valid another verdict than fp32 does."""
    assert active.manifest
    folder = ModelFolder(active.run.folder, active.manifest)
    for provider, precision in chosen_graphs(active.manifest).items():
        for one in ("fp32", precision):
            if (provider, one) not in active.seen_by_graph:
                model = active.load(active.recipe, folder, one, "cpu" if provider == CPU else "")
                _keep_predictions(active, model, provider)
                del model
        pair = (active.seen_by_graph[provider, one] for one in ("fp32", precision))
        if count := count_differences(*pair, point=point):
            message = f"Chose fp32 after all, as {precision} changes {count} verdict(s) on valid."
            active.emit(Notice(message=message))
            yield precision


def chosen_graphs(manifest: Manifest) -> dict[str, str]:
    """Return the precision of each provider that does not run fp32."""
    choices = manifest.fields.get("precisions", {}).items()
    return {provider: one["chosen"] for provider, one in choices if one["chosen"] != "fp32"}


def count_differences(*graphs: Sequence[Prediction], point: OperatingPoint) -> int:
    """Count the parts on whose verdict the graphs disagree."""
    verdicts = ({decide(one, point).verdict for one in part} for part in zip(*graphs, strict=True))
    return sum(len(given) > 1 for given in verdicts)


def without_graph(manifest: Manifest, precision: str) -> Manifest:
    """Return the manifest with fp32 in that graph's place."""
    hashes = {name: h for name, h in manifest.hashes.items() if name != files.GRAPHS[precision]}
    choices = {
        provider: one | {"chosen": "fp32"} if one["chosen"] == precision else one
        for provider, one in manifest.fields.get("precisions", {}).items()
    }
    return replace(manifest.with_fields(precisions=choices), hashes=hashes)


def _objection(precision: str, ours: _Trial, exact: _Trial) -> str:
    if (next(iter(exact.scores.values())) or 0) <= 2 * MAX_LOSS:
        return f"the model scores too little to show what {precision} would lose"
    if not is_within_tolerance(ours.scores, exact.scores):
        return f"{precision} loses over {MAX_LOSS:g} in a score"
    return f"{precision} is no faster" if ours.seconds > _MAX_TIME * exact.seconds else ""


def _explain(precision: str, objection: str, ours: _Trial, exact: _Trial) -> str:
    first = next(iter(exact.scores))
    title = first.upper().replace("SYNTHETIC_", "Synthetic ")
    figures = ", ".join(
        f"{name} {one.scores.get(first) or 0:.3f} in {1000 * one.seconds:.0f} ms"
        for name, one in (("fp32", exact), (precision, ours))
    )
    chosen = "fp32" if objection else precision
    why = objection or f"it is faster, and loses at most {MAX_LOSS:g}"
    return f"Chose {chosen}, as {why}. {title}: {figures}."


def is_within_tolerance(ours: Overall, exact: Overall) -> bool:
    """Tell whether no score drops by over MAX_LOSS. Where fp32 scores near 0, that cannot show."""
    measured = {name: score for name, score in exact.items() if score is not None}
    is_telling = next(iter(measured.values()), 0) > 2 * MAX_LOSS
    return is_telling and all((ours.get(n) or 0) >= s - MAX_LOSS for n, s in measured.items())


def _try(active: ActiveRun, model: Model, provider: str) -> _Trial:
    task = active.task
    valid = active.splits["valid"]
    try:
        predicted = active.predict(task, model, valid)
    except NanOutput:
        return _Trial({"ap": None}, 0)
    seconds = 1 / predicted.speed[f"{task.unit}_per_second"]
    if isinstance(model, ImageModel):
        _keep_predictions(active, model, provider)
        seconds = seconds_for_a_part(model, model.reader.opener(valid.samples[0])())
    return _Trial(Scores.of(task.score(valid, predicted.predictions)).overall, seconds)


def _keep_predictions(active: ActiveRun, model: Model, provider: str) -> None:
    task = active.task
    valid = active.splits["valid"]
    if isinstance(task, ImageTask) and isinstance(model, ImageModel):
        predictions = active.predict(task, model, valid).predictions
        parts = task.parts(model, valid, predictions, active.frames_of)
        active.seen_by_graph[provider, model.precision] = parts.predictions


def seconds_for_a_part(model: ImageModel, image: Image.Image) -> float:
    """Return the least time of a few calls, which other work on the machine moves least."""
    times: list[float] = []
    while len(times) < _TIMED_CALLS and (len(times) < 2 or sum(times) < _TIMED_SECONDS):
        began = time.perf_counter()
        model.forward(image, model.backend())
        times.append(time.perf_counter() - began)
    return min(times)
