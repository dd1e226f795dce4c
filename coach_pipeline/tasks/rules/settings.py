"""`rules`, as a user writes them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    field_validator,
    model_validator,
)

from coach_pipeline.contract.params import Options
from coach_runtime.errors import SettingsError, unknown_name
from coach_runtime.verdicts.limits import PIXELS, Size
from coach_runtime.verdicts.regions import SHAPES, parse_shape, require_box
from coach_runtime.verdicts.rules import DEFAULT

_MAX_REGIONS = 50


def _split_at_commas(value: object) -> object:
    """Read a list as `--set` gives it."""
    if not isinstance(value, str):
        return value
    return [*filter(None, map(str.strip, value.strip().strip("[]").split(",")))]


def _size(power: int) -> PlainValidator:
    def read(given: object) -> float | str:
        with suppress(ValueError):
            given = float(given) if isinstance(given, str) else given
        size = Size.parse(given, power)
        return str(size) if isinstance(given, str) else size.value

    return PlainValidator(read, json_schema_input_type=float | str)


def _box(corners: list[float]) -> list[float]:
    require_box(corners)
    return corners


Length = Annotated[Any, _size(1)]
Area = Annotated[Any, _size(2)]
Count = Annotated[int, Field(ge=0, le=10**6)]
Numbers = Annotated[list[float], BeforeValidator(_split_at_commas)]
Corners = Annotated[Numbers, AfterValidator(_box)]
File = Annotated[str, Field(min_length=1), AfterValidator(os.path.abspath)]


class LimitSettings(Options):
    _noun = "limit"

    length: Length | None = None
    width: Length | None = None
    area: Area | None = None
    total_area: Area | None = None
    count: Count | None = None

    @model_validator(mode="after")
    def _require_one(self) -> Self:
        if not self.model_dump(exclude_none=True):
            raise SettingsError(
                f"Give a class's limits one of {', '.join(type(self).model_fields)}. To allow "
                "none of it, write `count: 0`."
            )
        return self


class RegionSettings(Options):
    _noun = "key of a region"

    box: Numbers | None = None
    polygon: list[list[float]] | None = None
    ring: Numbers | None = None
    mask: File | None = None
    limits: dict[str, LimitSettings] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _require_one_shape(self) -> Self:
        shapes = self.model_dump(include=set(SHAPES), exclude_none=True)
        try:
            if shapes.keys() != {"mask"}:
                parse_shape(shapes, {})
        except ValueError as error:
            raise SettingsError(f"Bad region {shapes!r:.80}: {error}.") from None
        return self


class ReferenceSettings(Options):
    _noun = "key of the reference"

    image: File
    pattern: Corners | None = None


class TargetSettings(Options):
    _noun = "key of the target"

    image: File
    size: Length

    @field_validator("size")
    @classmethod
    def _require_a_unit(cls, given: float | str) -> float | str:
        size = Size.parse(given, 1)
        if size.unit == PIXELS or not size.value:
            raise ValueError("give the disc's diameter or the square's side, such as 20 mm")
        return given


class RuleSettings(Options):
    _noun = "rule"

    ignore: Annotated[list[str], BeforeValidator(_split_at_commas)] = Field(default_factory=list)
    min_size: Length = 0
    min_area: Area = 0
    region: Corners | None = None
    count: dict[str, Count] = Field(default_factory=dict)
    mm_per_pixel: float | None = Field(default=None, ge=1e-9, le=1e6)
    target: TargetSettings | None = None
    limits: dict[str, LimitSettings] = Field(default_factory=dict)
    regions: dict[str, RegionSettings] = Field(default_factory=dict, max_length=_MAX_REGIONS)
    reference: ReferenceSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, values: Any) -> Any:
        """Read the keys with dots that `--set` gives, and a reference that is only an image."""
        if not isinstance(values, dict):
            return values or {}
        nested = {key: value for key, value in values.items() if "." not in str(key)}
        if isinstance(nested.get("reference"), str | Path):
            nested["reference"] = {"image": str(nested["reference"])}
        for key in (str(key) for key in values if "." in str(key)):
            group, _, name = key.partition(".")
            entries = nested[group] = {**(nested.get(group) or {})}
            if group in ("limits", "regions") and "." in name:
                name, _, last = name.rpartition(".")
                entries[name] = {**entries.get(name, {}), last: values[key]}
            else:
                entries[name] = values[key]
        return nested

    @property
    def given(self) -> dict[str, Any]:
        """Those that are set, with their files by name."""
        return self.model_dump(exclude_defaults=True)

    @property
    def photos(self) -> list[str]:
        return [one.image for one in (self.target, self.reference) if one]

    @property
    def files(self) -> list[str]:
        return [*self.photos, *(one.mask for one in self.regions.values() if one.mask)]

    def all_limits(self) -> Iterator[tuple[str, LimitSettings]]:
        """Yield each class's limits, of the whole part and of each region."""
        for by_class in (self.limits, *(region.limits for region in self.regions.values())):
            yield from by_class.items()

    def require_classes_among(self, classes: Sequence[str], also: Sequence[str] = ()) -> None:
        """Raise SettingsError unless they suit these classes. Limits may name those `also`."""
        limited = dict(self.all_limits()).keys()
        for name in (*self.ignore, *self.count, *sorted(limited - {DEFAULT, *also})):
            if name not in classes:
                raise SettingsError(f"In `rules`: {unknown_name('class', name, classes)}")
        for names, roles in (
            (self.count.keys() & self.ignore, "ignored and counted"),
            (limited & self.ignore, "ignored and limited"),
            (limited & self.count, "counted exactly and limited"),
        ):
            if names:
                raise SettingsError(f"In `rules`, {min(names)} is both {roles}. Choose one.")
        if set(self.ignore) == set(classes):
            raise SettingsError("`rules` ignore every class, so every part would pass. Keep one.")


def map_files(rules: object, change: Callable[[str], str]) -> Any:
    """Return rules that are not yet checked, with each file's name changed."""
    if not isinstance(rules, Mapping):
        return rules

    def changed(fields: Any, key: str) -> Any:
        is_named = isinstance(fields, Mapping) and isinstance(fields.get(key), str)
        return {**fields, key: change(fields[key])} if is_named else fields

    mapped = dict(changed(rules, "reference"))
    for name in mapped.keys() & {"reference", "target"}:
        mapped[name] = changed(mapped[name], "image")
    if isinstance(mapped.get("regions"), Mapping):
        mapped["regions"] = {name: changed(one, "mask") for name, one in mapped["regions"].items()}
    return mapped
