"""Where coach keeps its files."""

import os
from pathlib import Path


def home_folder() -> Path:
    if chosen := os.environ.get("COACH_HOME"):
        return Path(chosen).expanduser().absolute()
    made_by_init = all(Path(name).exists() for name in ("coach.yaml", "workspace.yaml", "datasets"))
    default = Path("coach_home")
    return Path.cwd() if made_by_init and not default.exists() else default.absolute()


def inspections_folder() -> Path:
    """It has a server's log for each model's name."""
    return home_folder() / "inspections"
