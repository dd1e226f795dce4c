"""Containers that have outlived the process that started them."""

import json
from pathlib import Path
from urllib.parse import quote, unquote

from coach_pipeline.training.context import RunContext, home_id
from coach_pipeline.training.podman import podman
from coach_pipeline.training.run_folder import Run

_HOME = "coach.home"
_FOLDER = "coach.folder"
_CHECKPOINT_SECONDS = 10


def labels(context: RunContext, run: Path) -> list[str]:
    folder = quote(str(run), errors="surrogateescape")
    return [f"--label={_HOME}={home_id(context)}", f"--label={_FOLDER}={folder}"]


def remove_leftovers(context: RunContext, about_to_use: Path | None = None) -> int:
    """Remove this home's containers whose run folder nobody has locked, and count them."""
    listing = podman("ps", "--all", "--format=json", f"--filter=label={_HOME}={home_id(context)}")
    folders = {
        container["Id"]: Path(unquote(container["Labels"][_FOLDER], errors="surrogateescape"))
        for container in json.loads(listing.stdout or "[]")
    }
    ids = [i for i, path in folders.items() if path == about_to_use or not Run(path).is_at_work]
    if ids:
        podman("rm", "--force", "--ignore", f"--time={_CHECKPOINT_SECONDS}", *ids)
    return len(ids)
