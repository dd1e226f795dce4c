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


def attempt(name: str, check: Callable[..., str], *arguments: object, needed: bool) -> Finding:
    """Run a check. If it raises CoachError, that is an error if it is `needed`, or else a note."""
    try:
        return Finding(name, "ok", check(*arguments))
    except CoachError as error:
        return Finding(name, "error" if needed else "note", str(error))
