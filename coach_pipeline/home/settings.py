"""`coach.yaml`, and the order in which settings override each other."""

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
        merged |= layer.check(Settings, layer.values).model_dump(
            exclude_unset=True, exclude={"params"}
        )
    return Settings(**merged)


def merge_params(layers: Sequence[Layer], kind: type[Params]) -> Params:
    merged: dict[str, Any] = {}
    for layer in layers:
        given = layer.values.get("params", {})
        for name, value in layer.check(kind, given).model_dump(exclude_unset=True).items():
            merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value
    return kind.model_validate(merged)


class _Loader(yaml.SafeLoader):
    """Keeps keys as the text that they are, and refuses one that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            name = self.construct_scalar(key)  # So that a class named `no` or `01` stays that.
            if name in mapping:
                raise yaml.MarkedYAMLError(
                    problem=f"{name} is set twice", problem_mark=key.start_mark
                )
            mapping[name] = self.construct_object(value, deep=True)
        return mapping

    def compose_node(self, parent: yaml.Node | None, index: int) -> yaml.Node | None:
        if self.check_event(yaml.AliasEvent):  # A few of them can expand to gigabytes.
            raise yaml.MarkedYAMLError(
                problem="aliases are not supported", problem_mark=self.get_mark()
            )
        return super().compose_node(parent, index)


def read_layer(folder: Path) -> Layer:
    path = folder / FILE_NAME
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise SettingsError(f"{path} is over 1 MB, so it cannot be settings. Remove it.")
        values = yaml.load(path.read_bytes(), _Loader)
    except (FileNotFoundError, NotADirectoryError):
        values = None
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from error
    except (
        yaml.YAMLError,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        RecursionError,
    ) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise SettingsError(
            f"{path}{where}: {problem}. Write `key: value` lines in UTF-8, indented with spaces."
        ) from error
    if values is None:
        return Layer(str(path), {})
    if not isinstance(values, dict):
        raise SettingsError(f"{path} must hold `key: value` lines, such as `model: owlvit`.")
    if isinstance(values.get("version"), int) and values["version"] > FORMAT_VERSION:
        raise SettingsError(f"{path} has the newer version {values['version']}. Upgrade coach.")
    if (params := values.get("params")) is None:
        values.pop("params", None)
    elif isinstance(params, dict) and isinstance(checkpoint := params.get("checkpoint"), str):
        # A relative path means the same wherever coach is started from.
        if checkpoint.startswith(".") or (folder / checkpoint).exists():
            params["checkpoint"] = str(folder / checkpoint)
    return Layer(str(path), values)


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
