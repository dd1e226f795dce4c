"""The file of `coach serve --station`. A mistake in it is refused with its line."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyAddress,
    PlainValidator,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from coach_runtime import files
from coach_runtime.errors import CoachError, SettingsError, unknown_name
from coach_runtime.locations import exported_name, find_model
from coach_runtime.models.golden import read_samples
from coach_runtime.station.live_model import Place
from coach_runtime.station.shifts.plan import check_timezone, parse_shifts
from coach_runtime.yaml_text import line_of, parse_yaml

FORMAT_VERSION = 1
_MAX_BYTES = 1 << 20
_NAME = re.compile(r"\w[\w .-]{0,63}")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SOURCES = "rtsp://HOST/PATH, usb:0, gige:SERIAL or replay:FOLDER"
Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class _Mistake(ValueError):
    """Its place lies below that of the section which raises it."""

    def __init__(self, message: str, *place: object) -> None:
        super().__init__(message)
        self.place = place


def _require_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("Write a name of up to 64 letters, digits, dashes and dots")
    return name


def _expand(text: object) -> object:
    """Replace each ${NAME} with that environment variable, which keeps secrets out of the file."""
    for name in _VARIABLE.findall(str(text)):
        if name not in os.environ:
            raise ValueError(f"The environment variable {name} is not set. Set it")
    return (
        _VARIABLE.sub(lambda match: os.environ[match[1]], text) if isinstance(text, str) else text
    )


def _existing_file(path: Path, info: ValidationInfo) -> Path:
    found: Path = (info.context or {})["folder"] / path.expanduser()
    if not found.is_file():
        raise ValueError(f"{found} is no file. Fix the path")
    return found


def _network(text: object) -> Network:
    try:
        return ipaddress.ip_network(str(text), strict=False)
    except ValueError:
        raise ValueError("Write an address such as 10.0.0.5, or a network as 10.0.0.0/24") from None


Name = Annotated[str, AfterValidator(_require_name)]
Secret = Annotated[SecretStr, BeforeValidator(_expand)]
File = Annotated[Path, AfterValidator(_existing_file)]
Port = Annotated[int, Field(ge=1, le=65535)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _require_known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise _Mistake(unknown_name("setting", str(key)[:80], cls.model_fields), key)
        return given

    def _require_both(self, first: str, second: str) -> None:
        for given, other in ((first, second), (second, first)):
            if getattr(self, given) and not getattr(self, other):
                raise _Mistake(f"It needs `{other}` too. Add that", given)


class CameraSettings(_Section):
    source: Secret
    latency_ms: Annotated[float, Field(ge=0, le=60_000)] | None = None
    trigger: str = "Software"
    features: dict[str, str] = Field(default_factory=dict)

    @property
    def kind(self) -> str:
        scheme = self.source.get_secret_value().partition(":")[0].lower()
        return "rtsp" if scheme == "rtsps" else scheme

    @property
    def address(self) -> str:
        """What follows the kind. For RTSP, it may hold a password."""
        source = self.source.get_secret_value()
        return source if self.kind == "rtsp" else source.partition(":")[2]

    @field_validator("source")
    @classmethod
    def _from_the_files_folder(cls, source: SecretStr, info: ValidationInfo) -> SecretStr:
        kind, _, rest = source.get_secret_value().partition(":")
        if kind.lower() != "replay":
            return source
        folder = (info.context or {})["folder"] / Path(rest).expanduser()
        if not folder.is_dir():
            raise ValueError(f"{folder} is no folder. Fix the path")
        return SecretStr(f"replay:{folder}")

    @model_validator(mode="after")
    def _require_a_camera(self) -> Self:
        # No message quotes the source.
        if self.kind not in ("rtsp", "usb", "gige", "replay") or not self.address:
            raise _Mistake(f"This is no camera. Write {_SOURCES}", "source")
        if self.kind == "rtsp" and not _has_host(self.address):
            fix = "Write rtsp://USER:PASSWORD@HOST/PATH, with a password's / ? # as %2F %3F %23"
            raise _Mistake(f"This is no address. {fix}", "source")
        if self.kind != "gige" and "trigger" in self.model_fields_set:
            raise _Mistake("Only a gige camera has a trigger of its own. Remove it", "trigger")
        return self


class ListenerSettings(_Section):
    port: Port
    host: IPvAnyAddress | None = None
    allow: list[Annotated[Network, BeforeValidator(_network)]] = Field(default_factory=list)

    @property
    def address(self) -> str:
        return str(self.host or ("0.0.0.0" if self.allow else "127.0.0.1"))

    @field_validator("allow", mode="before")
    @classmethod
    def _accept_one(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _require_a_list_off_loopback(self) -> Self:
        if self.host and not (self.host.is_loopback or self.allow):
            raise _Mistake("Other machines can reach it. List those that may under `allow`", "host")
        return self


class ModbusSettings(ListenerSettings):
    port: Port = 5020


class OpcUaSettings(ListenerSettings):
    port: Port = 4840
    username: str | None = None
    password: Secret | None = None
    certificate: File | None = None
    key: File | None = None

    @model_validator(mode="after")
    def _require_pairs(self) -> Self:
        self._require_both("username", "password")
        self._require_both("certificate", "key")
        if self.password and self.allow and not self.certificate:
            raise _Mistake(
                "It would cross the network as plain text. Add `certificate`", "password"
            )
        return self


class MqttSettings(_Section):
    host: str = "127.0.0.1"
    port: Port | None = None
    topic: Annotated[str, Field(pattern="^[^#+\0]+$")] | None = None
    username: str | None = None
    password: Secret | None = None
    tls: bool = False
    ca: File | None = None
    certificate: File | None = None
    key: File | None = None

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.ca or self.certificate)

    @model_validator(mode="after")
    def _require_pairs(self) -> Self:
        self._require_both("certificate", "key")
        if self.password:
            self._require_both("username", "password")
        return self


def _model(words: object, info: ValidationInfo) -> tuple[str, Path]:
    """Return a model's name and folder. A folder beside the file goes before a dataset's name."""
    if not isinstance(words, str):
        raise ValueError("Write a dataset's name or a model's folder")
    beside = (info.context or {})["folder"] / Path(words).expanduser()
    is_beside = (beside / files.MANIFEST).exists() or (beside / "current").exists()
    try:
        name, path = find_model(str(beside) if is_beside else words, in_home_first=not is_beside)
    except CoachError as error:
        raise ValueError(str(error)) from None
    if not (path / files.MANIFEST).exists():
        raise ValueError(f"{path} holds no model. Train it, or give an exported folder")
    return exported_name(path) or name, path


def _golden_folder(path: Path, info: ValidationInfo) -> Path:
    found: Path = (info.context or {})["folder"] / path.expanduser()
    try:
        read_samples(found)
    except (CoachError, OSError) as error:
        raise ValueError(str(error)) from None
    return found


Model = Annotated[tuple[str, Path], BeforeValidator(_model)]


class _View(_Section):
    model: Model
    golden: Annotated[Path, AfterValidator(_golden_folder)] | None = None
    shadow: Model | None = None


def _place(given: object, info: ValidationInfo) -> Place:
    """Read a view of a job: its model alone, or with golden samples and a candidate."""
    if not isinstance(given, dict):
        return Place(*_model(given, info))
    view = _View.model_validate(given, context=info.context)
    return Place(*view.model, view.golden, view.shadow and view.shadow[1])


JobNumber = Annotated[int, Field(ge=1, le=65535)]
Models = Annotated[dict[Name, Annotated[Place, PlainValidator(_place)]], Field(min_length=1)]


class StationFile(_Section):
    version: Annotated[int, Field(ge=1)] = FORMAT_VERSION
    name: Name
    deadline_ms: Annotated[float, Field(gt=0, le=600_000)] = 1000
    timezone: Annotated[str, AfterValidator(check_timezone)] | None = None
    shifts: Annotated[tuple[str, ...], BeforeValidator(parse_shifts)] | None = None
    cameras: dict[Name, CameraSettings] = Field(default_factory=dict)
    jobs: Annotated[dict[JobNumber, Models], Field(min_length=1)]
    modbus: ModbusSettings | None = None
    opcua: OpcUaSettings | None = None
    mqtt: MqttSettings | None = None

    @field_validator("modbus", "opcua", "mqtt", mode="before")
    @classmethod
    def _defaults_if_empty(cls, given: object) -> object:
        return {} if given is None else given

    @field_validator("cameras", mode="before")
    @classmethod
    def _accept_bare_sources(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {
            name: {"source": one} if isinstance(one, str) else one for name, one in given.items()
        }

    @field_validator("jobs", mode="before")
    @classmethod
    def _require_distinct_numbers(cls, given: object) -> object:
        seen = set()
        for key in given if isinstance(given, dict) else ():
            if (number := str(key).lstrip("0+")) in seen:
                raise _Mistake("Another job has this number. Give each its own", key)
            seen.add(number)
        return given

    @model_validator(mode="after")
    def _require_a_camera_for_each_view(self) -> Self:
        if (self.modbus or self.opcua) and not self.cameras:
            raise _Mistake(
                "A trigger needs `cameras`. Add them", "modbus" if self.modbus else "opcua"
            )
        for number, models in self.jobs.items():
            for view in models.keys() - self.cameras.keys() if self.cameras else ():
                raise _Mistake(unknown_name("camera", view, self.cameras), "jobs", number, view)
        if self.modbus and self.opcua and self.modbus.port == self.opcua.port:
            raise _Mistake("Modbus has this port. Choose another", "opcua", "port")
        return self


def read_station_file(path: Path) -> StationFile:
    """Raise SettingsError with the line of the first mistake, and its fix."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError("it is over 1 MB, so it is no station's file.")
        given = parse_yaml(content)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise SettingsError(f"{path}, {error}") from None
    if not isinstance(given, dict):
        raise SettingsError(f"{path}, line 1: write `key: value` lines, with `jobs` among them.")
    version = str(given.get("version", FORMAT_VERSION))
    if version.isdecimal() and float(version) > FORMAT_VERSION:
        raise SettingsError(f"{path} has the newer version {version}. Upgrade coach.")
    context = {"folder": path.absolute().parent}
    try:
        return StationFile.model_validate({"name": path.stem} | given, context=context)
    except ValidationError as error:
        found = (
            (line_of(content, place), place, fix) for place, fix in map(_explain, error.errors())
        )
        line, place, message = min(found, key=lambda mistake: mistake[0])
        raise SettingsError(f"{path}, line {line}, at {'.'.join(place):.200}: {message}") from None


def _explain(error: ErrorDetails) -> tuple[list[str], str]:
    """Return a mistake's place, and what to do about it. pydantic's messages quote no value."""
    cause = error.get("ctx", {}).get("error")
    steps = (*error["loc"], *getattr(cause, "place", ()))
    fixes = {
        "missing": "This is missing. Add it",
        "dict_type": "Write `key: value` pairs here",
        "model_type": "Write `key: value` pairs here",
        "too_short": "This is empty. Add an entry",
    }
    message = str(
        cause or fixes.get(error["type"]) or error["msg"].replace("Input should", "It must")
    )
    return [str(step) for step in steps if step != "[key]"], f"{message.removesuffix('.')}."


def _has_host(address: str) -> bool:
    try:
        parts = urlsplit(address)
        # An @ further on belongs to a password, whose start was taken for the host.
        rest = parts.path + parts.query + parts.fragment
        return bool(parts.hostname) and parts.port != 0 and "@" not in rest
    except ValueError:
        return False
