"""Goals and rules last: a model records those that chose it, and hands them on to the next."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from coach_pipeline.home.settings import Layer, merge_settings
from coach_pipeline.tasks.options import FALSE_REJECT_RATE, EvaluationOptions
from coach_runtime.models.manifest import Manifest

_UNSET = {"goal": "null", "goals": "null", "rules": "null", "false_reject_rate": FALSE_REJECT_RATE}
LASTING = tuple(_UNSET)
FIELD = "goals"  # Of the manifest.

Goals = dict[str, Any]  # By setting, where that is not at its default.


def goals_of(options: EvaluationOptions) -> Goals:
    return options.model_dump(mode="json", include=set(LASTING), exclude_defaults=True)


def as_fields(in_effect: Goals, in_files: Goals) -> dict[str, Any]:
    """Return the manifest's record. `in_files` is what the coach.yaml files alone said."""
    if not (in_effect or in_files):
        return {}
    return {FIELD: {"in_effect": in_effect, "in_files": in_files}}


def recorded(manifest: Manifest) -> Goals:
    """Return the goals and rules that chose this model's thresholds."""
    if FIELD in manifest.fields:
        return dict(manifest.fields[FIELD]["in_effect"])
    return {"rules": manifest.fields["rules"]} if "rules" in manifest.fields else {}


def carried_layer(manifest: Manifest | None, files: Sequence[Layer], given: Layer) -> Layer:
    """Return the layer of settings that goes between the files' and those given for this run."""
    in_files = goals_of(merge_settings(files))
    return Layer("The live model", _carried(manifest, in_files, given.values) if manifest else {})


def describe(carried: Layer) -> str:
    said = "; ".join(f"{name} {json.dumps(value)}" for name, value in carried.values.items())
    undo = " ".join(f"--set {name}={_UNSET[name]}" for name in carried.values)
    return f"Keeping what the live model was given: {said}. To drop that, give {undo}."


def _carried(manifest: Manifest, in_files: Goals, given: Mapping[str, Any]) -> Goals:
    """Return the model's settings that differ from the files', and that nobody has changed since.

    One that is `given` for this run is changed. But rules and classes' goals are given one by one,
    so there only an empty value drops the others.
    """
    in_files_then = manifest.fields.get(FIELD, {}).get("in_files", {})
    own = recorded(manifest)
    defaults: Goals = EvaluationOptions().model_dump(include=set(LASTING)) | {"rules": {}}
    kept = {}
    for name in LASTING:
        is_added_to = name in ("rules", "goals") and bool(given.get(name))
        is_replaced = name in given and not is_added_to
        is_edited = in_files.get(name) != in_files_then.get(name)
        if not (is_replaced or is_edited) and own.get(name) != in_files.get(name):
            kept[name] = own.get(name, defaults[name])
    return kept
