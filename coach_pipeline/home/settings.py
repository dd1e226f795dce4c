"""`coach.yaml`, and the order in which settings override each other.

The home's file comes first, then a dataset's own, which may tighten the gate but never loosen it,
then what is given for one run.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from coach_pipeline.contract.events import Listener, Notice, ignore
from coach_pipeline.contract.params import BaseParams, Options
from coach_pipeline.contract.recipes.detector import DetectorParams
from coach_pipeline.datasets.archive_paths import with_archive_paths
from coach_pipeline.datasets.index.names import split_of_folder
from coach_pipeline.datasets.index.tree import read_plain_file
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.home.gate import GateRules
from coach_pipeline.home.webhook_formats import WebhookFormat
from coach_pipeline.recipes.catalogue import AUTO, BUILT_IN, find_recipe
from coach_pipeline.tasks.options import Goal
from coach_pipeline.tasks.rules.settings import map_files
from coach_pipeline.training.context import Placement
from coach_runtime.errors import SettingsError, unknown_name
from coach_runtime.station.shifts.plan import DEFAULT_SHIFTS, check_timezone, parse_shifts
from coach_runtime.yaml_text import parse_yaml

FILE_NAME = "coach.yaml"
FORMAT_VERSION = 1
_MISSPELT = ("coach.yml", "Coach.yaml", "coach.yaml.txt", ".coach.yaml")
_MAX_FILE = 1 << 20
_HOME_ONLY = ("runner", "image", "memory", "gpus", "cache_gb")

FIRST_FILE = """\
# Settings for every dataset. A coach.yaml in a dataset's folder overrides most.
# Remove a # to use a line. docs/configuration.md lists them all.
version: {version}
model: {model}  # auto chooses a recipe for each dataset
runner: auto  # auto, podman or local
device: auto  # auto, cuda or cpu
# cron: "0 2 * * *"  # retrain at two each night, where something has changed
# timezone: UTC
# start_from: current  # retrain from the live model, which is quicker
# goal: escapes <= 1%  # by default, the fewest escapes with 5% of false rejects
# rules: {{min_size: 5}}  # what makes a part faulty; the default is any detection
# promote: false  # only `coach models promote` then changes the live model
params:
  # num_epochs: 10
"""
WORKSPACE = """\
# For Dagster's own commands, such as `dagster dev`, run in this folder. `coach ui` needs none.
load_from:
  - python_module:
      module_name: coach_pipeline.definitions
      location_name: coach
"""

Checked = TypeVar("Checked", bound=Options)
Parameters = TypeVar("Parameters", bound=BaseParams)


class Settings(GateRules, DatasetOptions, Placement):
    version: int = Field(default=FORMAT_VERSION, description="The version of this file's format.")
    model: str = Field(
        default=AUTO, description="The recipe to train, or `auto` to let coach choose."
    )
    retrain: bool = Field(default=False, description="Train afresh even if the same work is done.")
    resume: bool = Field(
        default=False, description="Go on with the dataset's last run, with its own parameters."
    )
    start_from: Literal["base", "current"] = Field(
        default="base", description="Tune the `base` weights, or go on from the `current` model."
    )
    auto_train: bool = Field(
        default=True, description="Let the sensor and the schedule start runs."
    )
    promote: bool = Field(
        default=True, description="Promote each model that passes the gate. Off, only you do."
    )
    retries: int = Field(
        default=3, ge=0, le=100, description="Further tries of a step whose trainer was cut off."
    )
    params: dict[str, Any] = Field(default_factory=dict, description="The recipe's parameters.")
    model_params: dict[str, dict[str, Any]] = Field(
        default_factory=dict,
        description="Parameters for one recipe alone, such as `compact: {preset: fast}`.",
    )

    @field_validator("model_params")
    @classmethod
    def _require_recipes(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name in given:
            find_recipe(name)
        return given


class HomeSettings(Options):
    """Only the home's file has these, so a dataset that is dropped in cannot change them."""

    cron: Annotated[str, Field(pattern=r"^(@[a-z]+|\S+( +\S+){4})$")] | None = Field(
        default=None, description="When to retrain, such as `0 2 * * *` for two each night."
    )
    timezone: Annotated[str, AfterValidator(check_timezone)] = Field(
        default="UTC",
        description="The cron's zone, such as `Europe/Berlin`. If it is set, the shifts' too.",
    )
    shifts: Annotated[tuple[str, ...], BeforeValidator(parse_shifts)] = Field(
        default=DEFAULT_SHIFTS, description="When each shift starts."
    )
    settle_seconds: float = Field(
        default=30, ge=0, description="A copy has finished when no file has changed for this long."
    )
    webhook: str | None = Field(
        default=None,
        description="A URL to tell of failures, promotions and refusals. Or set `COACH_WEBHOOK`.",
    )
    webhook_format: WebhookFormat = Field(
        default="auto", description="The shape of the webhook's body. `auto` goes by its address."
    )
    accept_marks: bool = Field(
        default=False, description="Use operators' marks as labels with nobody accepting them."
    )
    max_gb: Annotated[float, Field(gt=0)] | None = Field(
        default=None, description="Past this size, old runs and the cache go. Versions never do."
    )

    @field_validator("webhook", mode="before")
    @classmethod
    def _require_http(cls, url: object) -> object:
        if url and not (isinstance(url, str) and url.startswith(("http://", "https://"))):
            # Not a ValueError, whose message would repeat the secret.
            raise SettingsError("Bad setting webhook: give a URL that starts with https://.")
        return url


@dataclass(frozen=True)
class Layer:
    """Settings from one place."""

    origin: str
    values: Mapping[str, Any]
    ignored: Sequence[str] = ()  # A sentence for each setting that was taken out of `values`.

    @property
    def is_file(self) -> bool:
        """Whether it is a coach.yaml, and not what was given for one run."""
        return Path(self.origin).name == FILE_NAME

    def check(self, kind: type[Checked], values: Mapping[str, Any]) -> Checked:
        try:
            return kind.model_validate(values)
        except SettingsError as error:
            raise SettingsError(f"{self.origin}: {error}") from None


def read_home(folder: Path) -> tuple[Layer, HomeSettings]:
    """Return the settings that datasets inherit, and those that are the home's own."""
    layer = read_layer(folder)
    own = {k: v for k, v in layer.values.items() if k in HomeSettings.model_fields}
    inherited = {k: v for k, v in layer.values.items() if k not in own}
    if unknown := [k for k in inherited if k not in Settings.model_fields]:
        _refuse_loose_params(Layer(layer.origin, inherited))
        known = [*Settings.model_fields, *HomeSettings.model_fields]
        raise SettingsError(f"{layer.origin}: {unknown_name('setting', str(unknown[0]), known)}")
    if url := os.environ.get("COACH_WEBHOOK"):
        own["webhook"] = Layer("COACH_WEBHOOK", {}).check(HomeSettings, {"webhook": url}).webhook
    return Layer(layer.origin, inherited), layer.check(HomeSettings, own)


def read_layer(folder: Path) -> Layer:
    try:
        return _read_layer(folder)
    except SettingsError as error:
        raise SettingsError(with_archive_paths(str(error))) from None


def _read_layer(folder: Path) -> Layer:
    path = folder / FILE_NAME
    for other in (folder / name for name in _MISSPELT):
        if os.path.lexists(other) and not (path.exists() and path.samefile(other)):
            raise SettingsError(f"{other} is not read. Rename it {FILE_NAME}, or add it to that.")
    values = _read_yaml(path) or {}
    if not isinstance(values, dict):
        raise SettingsError(f"{path} must hold `key: value` lines, such as `model: auto`.")
    _refuse_newer(path, values)
    values["params"] = values.get("params") or {}
    of_models = values.get("model_params") or {}
    for params in (values["params"], *(of_models.values() if isinstance(of_models, dict) else ())):
        given = params.get("checkpoint") if isinstance(params, dict) else None
        # A relative path means the same wherever coach is started from.
        if isinstance(given, str) and (given.startswith(".") or os.path.lexists(folder / given)):
            params["checkpoint"] = str(folder / given)

    def in_full(name: str) -> str:
        return str((folder / Path(name).expanduser()).absolute())

    if isinstance(values.get("golden"), str):
        values["golden"] = in_full(values["golden"])
    if "rules" in values:
        values["rules"] = map_files(values["rules"], in_full)
    return Layer(with_archive_paths(str(path)), values)


def without_named_files(layer: Layer, dataset: Path) -> Layer:
    """Exclude golden samples and the rules' images that lie in the dataset, outside its splits."""
    settings = merge_settings([layer])
    named = [os.path.abspath(one) for one in (settings.golden, *settings.rules.files) if one]  # noqa: PTH100
    paths = (Path(os.path.relpath(one, dataset.absolute())) for one in named)
    inside = [
        path.as_posix()
        for path in paths
        if path.parts and not path.parts[0].startswith(".") and not split_of_folder(path.parts[0])
    ]
    if not inside:
        return layer
    return replace(layer, values={**layer.values, "exclude": [*settings.exclude, *inside]})


def require_known_version(folder: Path) -> None:
    """Refuse a home of a newer coach. Other mistakes in its file are found as it is read."""
    values = None
    with suppress(SettingsError):
        values = _read_yaml(folder / FILE_NAME)
    if isinstance(values, dict):
        _refuse_newer(folder / FILE_NAME, values)


def merge_settings(layers: Sequence[Layer]) -> Settings:
    """Merge the layers, weakest first. `params` are left for `merge_params`."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if misplaced := sorted(HomeSettings.model_fields.keys() & layer.values.keys()):
            raise SettingsError(
                f"{layer.origin}: {misplaced[0]} holds for every dataset. Set it in the home's "
                f"{FILE_NAME}."
            )
        _refuse_loose_params(layer)
        checked = layer.check(Settings, layer.values)
        _overlay(merged, checked.model_dump(exclude_unset=True, exclude={"params", "model_params"}))
    return Settings(**merged)


def merge_params(
    layers: Sequence[Layer], kind: type[Parameters], model: str = "", emit: Listener = ignore
) -> Parameters:
    """Merge the layers' parameters. In each, those for this `model` alone override the others.

    A file's shared `params` serve every model, so those that only other built-in recipes take are
    passed over with a notice. Anywhere else they are refused.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        shared = layer.values.get("params", {})
        own = layer.values.get("model_params", {}).get(model, {})
        passed_over = _for_other_recipes(shared, kind) if layer.is_file else []
        for name in passed_over:
            emit(Notice(message=f"{layer.origin}: {_lacks(model, name)}, so it is passed over."))
        shared = {name: value for name, value in shared.items() if name not in passed_over}
        for given in (shared, own):
            refused = _for_other_recipes(given, kind)
            if refused:
                raise SettingsError(
                    f"{layer.origin}: {_lacks(model, refused[0])}. Leave it out, or choose a model "
                    "that has it."
                )
            _overlay(merged, layer.check(kind, given).model_dump(exclude_unset=True))
    return kind.model_validate(merged)


def read_options(settings: Settings, params: BaseParams, emit: Listener) -> ReadOptions:
    options = DatasetOptions(**settings.model_dump(include=set(DatasetOptions.model_fields)))
    size = getattr(params, "image_size", None)
    tile = getattr(params, "tile_size", None)
    most = getattr(params, "max_objects", None)
    stretched = size if isinstance(params, DetectorParams) and not tile else None
    return ReadOptions(
        options, size, emit, tile_size=tile, max_objects=most, stretched_size=stretched
    )


def confine(layer: Layer, home: Settings) -> Layer:
    """Return the dataset's layer without what only the home may decide."""
    wanted = merge_settings([layer])
    allowed = _strictest(wanted, home) | {name: getattr(home, name) for name in _HOME_ONLY}
    if "goal" in layer.values:
        allowed["goal"] = _strictest_goal(Goal.parse(wanted.goal), home).text
        wanted = wanted.model_copy(update={"goal": Goal.parse(wanted.goal).text})
    changed = {
        name: value
        for name, value in allowed.items()
        if name in layer.values and value != getattr(wanted, name)
    }
    ignored = [_explain(layer.origin, name, value) for name, value in changed.items()]
    return Layer(layer.origin, {**layer.values, **changed}, ignored)


def _read_yaml(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_FILE:
            raise SettingsError(f"{path} is over 1 MB, so it cannot be settings. Remove it.")
        return parse_yaml(read_plain_file(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise SettingsError(f"{path}, {error}") from error


def _refuse_newer(path: Path, values: Mapping[str, Any]) -> None:
    version = str(values.get("version"))
    if version.isdecimal() and float(version) > FORMAT_VERSION:
        raise SettingsError(f"{path} has the newer version {version}. Upgrade coach.")


def _overlay(merged: dict[str, Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name == "rules":
            _overlay_rules(merged.setdefault(name, {}), value)
        else:
            merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value


def _overlay_rules(merged: dict[str, Any], rules: Mapping[str, Any]) -> None:
    """Replace each rule that is given. A class's limit leaves its others, and other classes'."""
    limits = merged.get("limits", {}) if rules.get("limits") != {} else {}
    merged.update(rules)
    _overlay(limits, rules.get("limits", {}))
    if limits:
        merged["limits"] = limits


def _refuse_loose_params(layer: Layer) -> None:
    for key, value in layer.values.items():
        if key not in Settings.model_fields and _recipes_with(key):
            raise SettingsError(
                f"{layer.origin}: {key} is a parameter. Put it under params, as in "
                f"`params: {{{key}: {value!s:.80}}}`."
            )


def _for_other_recipes(given: Mapping[str, Any], kind: type[BaseParams]) -> list[str]:
    return [name for name in given if name not in kind.model_fields and _recipes_with(name)]


def _recipes_with(parameter: str) -> list[str]:
    return [name for name, one in BUILT_IN.items() if parameter in one.params_type.model_fields]


def _lacks(model: str, parameter: str) -> str:
    others = ", ".join(_recipes_with(parameter))
    return f"{model or 'this model'} has no parameter {parameter} (it is for {others})"


def _strictest(wanted: Settings, home: Settings) -> dict[str, Any]:
    aimed = Settings(false_reject_rate=wanted.false_reject_rate).rate_limits["false_rejects"]
    most = Settings(false_reject_rate=home.false_reject_rate).rate_limits["false_rejects"]
    return {
        "promote": wanted.promote and home.promote,
        "min_score": max(wanted.min_score, home.min_score),
        "score_floor": max(wanted.score_floor, home.score_floor),
        "class_margin": min(wanted.class_margin, home.class_margin),
        "allow": [kind for kind in wanted.allow if kind in home.allow],
        "false_reject_rate": (wanted if aimed <= most else home).false_reject_rate,
        "goals": {
            name: text
            for name, text in wanted.goals.items()
            if _asks_as_much(Goal.parse(text), home.goal_of(name))
        },
    }


def _strictest_goal(wanted: Goal, home: Settings) -> Goal:
    """Return the dataset's goal, with the home's wherever that asks for more."""
    own = Goal.parse(home.goal)
    tighter: dict[str, Any] = {
        name: limit for name, limit in wanted.for_parts.items() if limit <= home.rate_limits[name]
    }
    if wanted.measure and _asks_as_much(wanted, own):
        tighter |= {"measure": wanted.measure, "least": wanted.least}
    return replace(own, **tighter)


def _asks_as_much(wanted: Goal, own: Goal) -> bool:
    """Tell whether a goal for recall or precision still holds under the wanted one."""
    if not own.least:
        return True
    return wanted.measure == own.measure and (wanted.least or 0) >= own.least


def _explain(origin: str, name: str, value: object) -> str:
    cause = "choose where it trains" if name in _HOME_ONLY else "loosen the gate"
    return (
        f"{origin}: a dataset may not {cause}, so {name} is {value or 'off'}. Set it in the home's "
        f"{FILE_NAME}, or with --set."
    )
