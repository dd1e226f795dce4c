"""What a machine must have before it takes work, and how many steps it takes at once."""

from collections.abc import Sequence

from coach_pipeline.defs.fleet import queues
from coach_pipeline.defs.fleet.membership import require_the_fleets_home
from coach_pipeline.defs.fleet.services import POSTGRES, REDIS, Services, reach_services
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import Settings, merge_settings
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.training import podman, runners
from coach_pipeline.training.context import Slot
from coach_pipeline.training.images import exists, image_tag
from coach_runtime.errors import SetupError
from coach_runtime.models.devices import VISIBLE, Device, choose_device
from coach_runtime.models.folder import log

_CPU_SLOTS = 2


def join(
    home: Home, name: str, wanted: Sequence[str], gpus: Sequence[int], count: int | None
) -> tuple[Services, list[Slot]]:
    """Writes nothing, so a mount point that is still empty stays so."""
    if not (services := reach_services(home)):
        raise SetupError(f"Set {POSTGRES} and {REDIS} to the fleet's, or start `coach fleet`.")
    require_the_fleets_home(home, services)
    if queues.GPU not in wanted:
        return services, [Slot(f"{name} {n}") for n in range(count or _CPU_SLOTS)]
    settings = merge_settings([home.layer()])
    if (device := choose_device(settings.device)).fell_back:
        log.warning("Working on the CPU: %s", device.reason)
    _require_a_trainer(settings, device)
    return services, gpu_slots(name, slot_gpus(device), gpus, count)


def slot_gpus(device: Device) -> list[int]:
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
