"""The prediction stage: the exported model's answers for the validation split."""

from contextlib import suppress
from typing import Any

from coach_pipeline.contract.events import Warned
from coach_pipeline.reporting.summary import Summary
from coach_pipeline.stages.active_run import ActiveRun, Predicted, code_key
from coach_runtime import files
from coach_runtime.errors import ModelError
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import json_sha256, read_json, write_json
from coach_runtime.stored import Stored


class Speed(Stored):
    """`speed.json`: how inference went. It is written last, so it says that the stage is done."""

    values: dict[str, Any]
    # Earlier releases kept neither.
    predictions_sha256: str | None = None
    code_key: str | None = None


def predict(active: ActiveRun, manifest: Manifest) -> Summary:
    """Store the predictions for valid, and draw previews."""
    folder = active.path(files.PREVIEWS)
    with active.working_on("inference"):
        predicted = valid_predictions(active)
        write_json(active.path(files.PREDICTIONS), predicted.predictions)
        valid = active.splits["valid"]
        pictures = active.task.draw_previews(valid, predicted.predictions, manifest, folder)
        speed = Speed(
            values=predicted.speed, predictions_sha256=predicted.sha256, code_key=_code_key(active)
        )
        speed.write(active.path(files.SPEED))
    values = predicted.speed | {"predictions": active.path(files.PREDICTIONS)}
    if pictures:
        values["previews"] = folder
    warnings = [predicted.speed["provider_reason"]] if "fell_back" in predicted.speed else []
    return Summary(values, pictures=pictures, warnings=warnings)


def _code_key(active: ActiveRun) -> str:
    return code_key(type(active.task), active.recipe.model_type)


def valid_predictions(active: ActiveRun) -> Predicted:
    return stored_predictions(active) or active.predict(
        active.task, active.own_model(), active.splits["valid"]
    )


def stored_predictions(active: ActiveRun) -> Predicted | None:
    """Return those of a stage that is done, unless they have been damaged or outdated since."""
    speed = Speed.read_or_none(active.path(files.SPEED))
    if not (speed and speed.predictions_sha256 and speed.code_key == _code_key(active)):
        return None
    path = active.path(files.PREDICTIONS)
    with suppress(ModelError):
        predictions = read_json(path)
        sha256 = json_sha256(predictions)
        if sha256 == speed.predictions_sha256:
            return Predicted(predictions=predictions, speed=speed.values, sha256=sha256)
    active.emit(Warned(message=f"{path} is missing or damaged, so it is made again."))
    active.run.remove(files.SPEED)
    return None
