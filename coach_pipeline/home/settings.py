"""`coach.yaml`, and the order in which settings override each other."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import Field

from coach_pipeline.contract.errors import SettingsError
from coach_pipeline.contract.params import Options, Params
from coach_pipeline.training.context import Placement

FILE_NAME = "coach.yaml"
FORMAT_VERSION = 1
_LARGEST_FILE = 1 << 20

Checked = TypeVar("Checked", bound=Options)


class Settings(Placement):
    version: int = Field(default=FORMAT_VERSION, description="The version of this file's format.")
    model: str = Field(default="owlvit", description="The recipe to train.")
    retrain: bool = Field(default=False, description="Train afresh even if the same work is done.")
    resume: bool = Field(
        default=False, description="Go on with the dataset's last run, with its own parameters."
    )
    params: dict[str, Any] = Field(default_factory=dict, description="The recipe's parameters.")


@dataclass(frozen=True)
class Layer:
    """Settings from one place."""

    origin: str
    values: Mapping[str, Any]

    def check(self, kind: type[Checked], values: Mapping[str, Any]) -> Checked:
        try:
            return kind.model_validate(values)
        except SettingsError as error:
            raise SettingsError(f"{self.origin}: {error}") from None


def merge_settings(layers: Sequence[Layer]) -> Settings:
    """Weakest first. `params` are left for `merge_params`, which knows the recipe."""
    merged: dict[str, Any] = {}
    for layer in layers:
        checked = layer.check(Settings, layer.values)
        merged |= checked.model_dump(exclude_unset=True, exclude={"params"})
    return Settings(**merged)


def merge_params(layers: Sequence[Layer], kind: type[Params]) -> Params:
    merged: dict[str, Any] = {}
    for layer in layers:
        given = layer.values.get("params", {})
        for name, value in layer.check(kind, given).model_dump(exclude_unset=True).items():
            merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value
    return kind.model_validate(merged)


class _Loader(yaml.BaseLoader):
    """Reads every value as text, for the settings' own types to interpret.

    YAML's guesses would make a class named `no` false and `010` eight. No tag is ever run.
    """

    def construct_scalar(self, node: yaml.Node) -> Any:
        text = super().construct_scalar(node)  # type: ignore[arg-type]
        is_quoted = getattr(node, "style", None)
        return None if text in ("", "~", "null") and not is_quoted else text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            if (name := self.construct_scalar(key)) in mapping:
                raise yaml.MarkedYAMLError(
                    problem=f"{name} is set twice", problem_mark=key.start_mark
                )
            mapping[name] = self.construct_object(value)
        return mapping

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # A few of them can expand to gigabytes.
            raise yaml.MarkedYAMLError(
                problem="aliases are not supported", problem_mark=self.get_mark()
            )
        return super().compose_node(parent, index)


def read_layer(folder: Path) -> Layer:
    path = folder / FILE_NAME
    values = _read_yaml(path) or {}
    if not isinstance(values, dict):
        raise SettingsError(f"{path} must hold `key: value` lines, such as `model: owlvit`.")
    if (version := str(values.get("version"))).isdecimal() and float(version) > FORMAT_VERSION:
        raise SettingsError(f"{path} has the newer version {version}. Upgrade coach.")
    params = values["params"] = values.get("params") or {}
    checkpoint = params.get("checkpoint") if isinstance(params, dict) else None
    # A relative path means the same wherever coach is started from.
    if isinstance(checkpoint, str) and (
        checkpoint[:1] == "." or os.path.lexists(folder / checkpoint)
    ):
        params["checkpoint"] = str(folder / checkpoint)
    return Layer(str(path), values)


def _read_yaml(path: Path) -> Any:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise SettingsError(f"{path} is over 1 MB, so it cannot be settings. Remove it.")
        return yaml.load(path.read_bytes(), _Loader)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise SettingsError(
            f"{path}{where}: {problem}. Write `key: value` lines in UTF-8, indented with spaces."
        ) from error


def first_file(model: str, reason: str) -> str:
    return f"""\
# Settings for every dataset. A {FILE_NAME} in a dataset's folder overrides them.
version: {FORMAT_VERSION}
model: {model}  # chosen because {reason}
runner: auto  # auto, podman or local
device: auto  # auto, cuda or cpu
params:
  # num_epochs: 10
"""
