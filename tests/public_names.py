"""Finds all that users' programs may rely on. `make docs` adds what is new to public_names.txt."""

import inspect
from enum import Enum
from pathlib import Path

import click
from pydantic import BaseModel

import coach_pipeline
from coach_pipeline import ClassFolders, GoodParts, Model, Recipe, Task, definitions
from coach_pipeline.cli import main
from coach_pipeline.home.settings import HomeSettings, Settings
from coach_pipeline.pipeline.evaluation import Evaluation
from coach_pipeline.pipeline.promotion import Promotion
from coach_pipeline.runtime.detector import DetectorModel
from coach_pipeline.runtime.image_model import ImageModel
from coach_pipeline.runtime.inspectors import Inspector
from coach_pipeline.runtime.recursive import RecursiveModel
from coach_pipeline.tasks.options import RuleSettings
from coach_pipeline.verdicts.inspections import (
    AnomalyResult,
    Classification,
    DetectionResult,
    HeatmapResult,
    Inspection,
)

LIST = Path(__file__).with_suffix(".txt")
# What docs/add-a-model.md does not offer.
_COACHS_OWN = {
    Recipe: {"read_dataset", "check_parity", "predict_validation", "evaluate"},
    Task: set(vars(Task))
    - {*Task.__abstractmethods__, "check_parity", "read_splits", "write_demo"},
}


def _arguments(name, function):
    """Those that can be given by place keep their place."""
    given = [
        p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")
    ]
    for place, one in enumerate(given):
        if one.name.startswith("_") or one.kind == one.VAR_KEYWORD:
            continue
        yield f"{name}({one.name}=)"
        if one.kind == one.POSITIONAL_OR_KEYWORD:
            yield f"{name}({place}: {one.name})"


def _members(name, thing):
    yield name
    kind = thing if inspect.isclass(thing) else type(thing)
    if issubclass(kind, BaseModel):
        yield from (f"{name}.{field}" for field in kind.model_fields)
        return
    if issubclass(kind, Enum):
        yield from (f"{name}.{member}" for member in kind.__members__)
        return
    if inspect.isfunction(thing):
        yield from _arguments(name, thing)
        return
    if not inspect.isclass(thing):  # A recipe, whose other members are coach's own.
        yield from _arguments(f"{name}.load", thing.load)
        return
    inherited = vars(Model) if issubclass(kind, Model) else {}
    for member, value in {**inherited, **vars(kind)}.items():
        if member in _COACHS_OWN.get(kind, ()):
            continue
        function = getattr(value, "__func__", value)
        is_made_by_users = not issubclass(kind, Model | Evaluation | Promotion | Inspection)
        if member == "__init__" and is_made_by_users and not getattr(kind, "_is_protocol", False):
            yield from _arguments(name, function)
        elif not member.startswith("_") and inspect.isfunction(function):
            yield f"{name}.{member}"
            yield from _arguments(f"{name}.{member}", function)
        elif not member.startswith("_") and isinstance(value, property):
            yield f"{name}.{member}"


def _commands(name, command):
    yield name
    for option in command.params:
        if isinstance(option, click.Option):
            yield from (f"{name} {flag}" for flag in option.opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


def find():
    for name in coach_pipeline.__all__:
        yield from _members(f"python {name}", getattr(coach_pipeline, name))
    yield from _members("python OwlVit.load()", DetectorModel)
    yield from _members("python load_model()", Inspector)
    for kind in (GoodParts, ClassFolders):
        yield from _arguments(f"python {kind.__name__}.validate", kind.validate)
    for result in (Inspection, DetectionResult, AnomalyResult, Classification):
        yield from _members(f"python inspect() {result.__name__}", result)
    yield from _members("python inspect() Inspection", HeatmapResult)
    yield from _members("python load_model()", ImageModel)
    yield from (f"rule {name}" for name in RuleSettings.model_fields)
    yield from _members("python Trm.load()", RecursiveModel)
    yield from _members("python Trainer.evaluate()", Evaluation)
    yield from _members("python Trainer.promote()", Promotion)
    yield from _arguments("python definitions.with_prefix", definitions.with_prefix)
    yield from _commands("coach", main)
    yield from (
        f"setting {name}" for name in {**Settings.model_fields, **HomeSettings.model_fields}
    )
    defs = definitions.defs
    yield from (f"dagster asset {asset.key.to_user_string()}" for asset in defs.assets)
    yield from (f"dagster check {key.name}" for asset in defs.assets for key in asset.check_keys)
    yield from (f"dagster {one.name}" for one in (*defs.jobs, *defs.sensors, *defs.schedules))
    yield from (f"dagster resource {name}" for name in defs.resources)


if __name__ == "__main__":
    LIST.write_text("\n".join(sorted({*LIST.read_text().splitlines(), *find()})) + "\n")
