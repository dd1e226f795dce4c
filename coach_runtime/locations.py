"""Where coach keeps its files."""

import json
import os
from contextlib import suppress
from pathlib import Path

from coach_runtime import files
from coach_runtime.errors import ModelError


def home_folder() -> Path:
    if chosen := os.environ.get("COACH_HOME"):
        return Path(chosen).expanduser().absolute()
    made_by_init = all(Path(name).exists() for name in ("coach.yaml", "workspace.yaml", "datasets"))
    default = Path("coach_home")
    return Path.cwd() if made_by_init and not default.exists() else default.absolute()


def inspections_folder() -> Path:
    """Return the folder with a server's log for each model's name."""
    return home_folder() / "inspections"


def find_model(words: str, in_home_first: bool = False) -> tuple[str, Path]:
    """Return a model's name and folder, from a dataset's name or a folder. Links are kept."""
    path = Path(os.path.abspath(words))  # noqa: PTH100
    in_home = home_folder() / "models" / words / "current"
    if in_home_first and os.path.lexists(in_home):
        path = in_home
    elif not (path / files.MANIFEST).exists():
        if os.path.lexists(path / "current"):
            path /= "current"
        elif os.path.lexists(in_home):
            path = in_home
        elif not path.is_dir():
            raise ModelError(
                f"{words} is neither a model's folder nor promoted in {home_folder()}. See "
                "`coach models list`."
            )
    if path.name == "current":
        return path.parent.name, path
    if path.parent.name == "versions":
        return path.parents[1].name, path
    return path.name, path


def exported_name(folder: Path) -> str | None:
    """Return the name of the dataset that a folder was exported from."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # Loading it names any damage.
        return str(json.loads((folder / files.VERSION).read_bytes())["dataset"] or "") or None
    return None
