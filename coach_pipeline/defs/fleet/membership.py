"""What a machine needs before it takes work: the fleet's own home, a trainer, and its slots."""

import uuid
from collections.abc import Sequence
from pathlib import Path

from coach_pipeline.defs.fleet.services import GPU, POSTGRES, REDIS, Services, reach_services
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import Settings, merge_settings
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.training import podman, runners
from coach_pipeline.training.context import Slot
from coach_pipeline.training.images import exists, image_tag
from coach_runtime.errors import SetupError
from coach_runtime.models.devices import VISIBLE, Device, choose_device
from coach_runtime.models.folder import log
from coach_runtime.stored import Stored

_CPU_SLOTS = 2
_KEY = "coach:home"
_MOUNTS = Path("/proc/self/mounts")
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "noflock", "nobrl"}


class _HomeId(Stored):
    """`fleet/home.json`. It is new at each start, so that a copy of the home soon differs."""

    folder: str
    token: str


def announce(home: Home, services: Services) -> None:
    """Make this home the fleet's, by storing one id in it and in Redis."""
    require_shared_locks(home)
    home_id = _HomeId(folder=str(home.folder.resolve()), token=uuid.uuid4().hex)
    home.fleet.mkdir(exist_ok=True)
    home_id.write(home.fleet / "home.json")
    services.ask_redis("SET", _KEY, home_id.model_dump_json())


def is_announced(services: Services) -> bool:
    return bool(services.ask_redis("EXISTS", _KEY))


def join(
    home: Home, name: str, wanted: Sequence[str], gpus: Sequence[int], count: int | None
) -> tuple[Services, list[Slot]]:
    """Check this machine and return a worker's slots. An empty mount point stays empty."""
    services = reach_services(home)
    if not services:
        raise SetupError(f"Set {POSTGRES} and {REDIS} to the fleet's, or start `coach fleet`.")
    require_the_fleets_home(home, services)
    if GPU not in wanted:
        return services, [Slot(f"{name} {n}") for n in range(count or _CPU_SLOTS)]
    settings = merge_settings([home.layer()])
    device = choose_device(settings.device)
    if device.fell_back:
        log.warning("Working on the CPU: %s", device.reason)
    _require_a_trainer(settings, device)
    return services, gpu_slots(name, whole_gpus(device), gpus, count)


def require_the_fleets_home(home: Home, services: Services) -> str:
    path = home.fleet / "home.json"
    announced = services.ask_redis("GET", _KEY)
    ours = _HomeId.read(path) if path.exists() else None
    theirs = _HomeId.model_validate_json(announced) if announced else ours
    if not theirs:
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
    folder = home.folder.resolve()
    options = {}
    for line in _MOUNTS.read_text(errors="replace").splitlines() if _MOUNTS.exists() else ():
        _, place, _, listed, *_ = line.split(" ")
        options[Path(place.replace("\\040", " "))] = set(listed.split(","))
    nearest = next((options[path] for path in (folder, *folder.parents) if path in options), set())
    if found := nearest & _LOCAL_LOCKS:
        raise SetupError(
            f"{folder} is mounted with {min(found)}, so other machines would not see its file "
            "locks. Mount it without that."
        )


def whole_gpus(device: Device) -> list[int]:
    if not all(map(str.isdecimal, device.gpus)):
        raise SetupError(f"A worker takes whole GPUs. Take the MIG slices out of {VISIBLE}.")
    return [int(gpu) for gpu in device.gpus]


def gpu_slots(
    name: str, present: Sequence[int], chosen: Sequence[int], count: int | None
) -> list[Slot]:
    if absent := [gpu for gpu in chosen if gpu not in present]:
        raise SetupError(f"There is no GPU {absent[0]} to use here: coach sees {list(present)}.")
    if not present:
        return [Slot(f"{name} {n}") for n in range(count or 1)]
    gpus = list(dict.fromkeys(chosen or present))
    if count and count > len(gpus):
        raise SetupError(f"Each step needs its own GPU, so --slots can be {len(gpus)} at most.")
    return [Slot(f"{name} {gpu}", gpu) for gpu in gpus[:count]]


def _require_a_trainer(settings: Settings, device: Device) -> None:
    if not runners.uses_podman(settings):
        runners.trainer_versions()
        return
    podman.require_working(*podman.gpu_options(device.gpus))
    image = settings.image or image_tag(find_recipe(settings.model), device.kind)
    if not exists(image):
        fix = f"podman pull {image}" if settings.image else f"coach image build {settings.model}"
        raise SetupError(f"This machine lacks the image {image}. Run `{fix}`, then start again.")
