"""Makes sure that a machine sees the very home that the fleet works on, with working locks."""

import uuid
from pathlib import Path

from coach_pipeline.defs.fleet.services import Services
from coach_pipeline.home.layout import Home
from coach_runtime.errors import SetupError
from coach_runtime.stored import Stored

_KEY = "coach:home"
_MOUNTS = Path("/proc/self/mounts")
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "noflock", "nobrl"}


class Mark(Stored):
    """`fleet/home.json`. It is new at each start, so that a copy of the home soon differs."""

    folder: str
    token: str


def announce(home: Home, services: Services) -> None:
    require_shared_locks(home)
    mark = Mark(folder=str(home.folder.resolve()), token=uuid.uuid4().hex)
    home.fleet.mkdir(exist_ok=True)
    mark.write(home.fleet / "home.json")
    services.ask_redis("SET", _KEY, mark.model_dump_json())


def is_announced(services: Services) -> bool:
    return bool(services.ask_redis("EXISTS", _KEY))


def require_the_fleets_home(home: Home, services: Services) -> str:
    path, known = home.fleet / "home.json", services.ask_redis("GET", _KEY)
    ours = Mark.read(path) if path.exists() else None
    if not (theirs := Mark.model_validate_json(known) if known else ours):
        raise SetupError(
            f"{home.folder} is not a fleet's home. Mount the shared home and set COACH_HOME to it. "
            "For a new fleet, first start `coach ui` there."
        )
    # Runs name their files by absolute paths.
    if ours != theirs or theirs.folder != str(home.folder.resolve()):
        raise SetupError(
            f"{home.folder} is not the fleet's shared home. Mount that at {theirs.folder}, as it "
            "is where `coach ui` runs, and set COACH_HOME to it. A copy will not do."
        )
    require_shared_locks(home)
    return f"{home.folder} is the fleet's."


def require_shared_locks(home: Home) -> None:
    folder, options = home.folder.resolve(), {}
    for line in _MOUNTS.read_text(errors="replace").splitlines() if _MOUNTS.exists() else ():
        _, place, _, listed, *_ = line.split(" ")
        options[Path(place.replace("\\040", " "))] = set(listed.split(","))
    nearest = next((options[path] for path in (folder, *folder.parents) if path in options), set())
    if found := nearest & _LOCAL_LOCKS:
        raise SetupError(
            f"{folder} is mounted with {min(found)}, so other machines would not see its file "
            "locks. Mount it without that."
        )
