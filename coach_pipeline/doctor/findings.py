"""The result of one check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from coach_runtime.errors import CoachError


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "note", "error"]
    message: str


def attempt(name: str, check: Callable[[], str], *, needed: bool) -> Finding:
    try:
        return Finding(name, "ok", check())
    except CoachError as error:
        return Finding(name, "error" if needed else "note", str(error))
