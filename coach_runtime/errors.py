"""The errors that a user can fix. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable

RESTORE = "Restore it, or delete it and train again."


class CoachError(Exception):
    """The base of every error that coach raises on purpose."""


class DatasetError(CoachError):
    """A dataset cannot be trained on as it stands."""


class SettingsError(CoachError):
    """A setting or parameter is unknown or out of range."""


class SetupError(CoachError):
    """This machine lacks something: podman, an image, base weights or a GPU."""


class TrainingError(CoachError):
    """Training or export started and did not finish."""


class Interrupted(TrainingError):
    """Something outside the work ended it, so another try may succeed."""


class ModelError(CoachError):
    """A model or checkpoint is incomplete, damaged or of another kind."""


class DamagedFile(ModelError):
    def __init__(self, path: object, cause: str, fix: str = RESTORE) -> None:
        super().__init__(f"{path} is damaged ({cause}). {fix}")


class NewerFormat(ModelError):
    """A later coach wrote the file and needs it as it is, so it must not be taken for damage."""

    def __init__(self, path: object, version: int, known: int) -> None:
        super().__init__(
            f"{path} has format version {version}, and this coach reads up to {known}. "
            "Upgrade coach."
        )


class InputError(CoachError):
    """An image, prompt or limit given for inference cannot be used."""


class TooLarge(InputError):
    """An input is past a stated limit."""


BY_NAME = {error.__name__: error for error in (*CoachError.__subclasses__(), Interrupted)}


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {kind} {name!r}.{guess} Choose from: {', '.join(choices)}."


def require_number(name: str, value: object, low: float, high: float) -> None:
    """Raise ValueError unless it is in range. With whole-number limits, it must be whole."""
    is_number = isinstance(value, int if isinstance(low, int) else int | float)
    if not (is_number and low <= value <= high) or isinstance(value, bool):  # type: ignore[operator]
        raise ValueError(f"{name} is {value!r:.40}, not a number from {low:g} to {high:g}")
