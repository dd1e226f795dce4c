"""What works on this machine. An error would stop the home's next run."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from coach_pipeline.defs.fleet.membership import require_the_fleets_home
from coach_pipeline.defs.fleet.services import CPU, GPU, Services, find_services
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import Settings, merge_params, merge_settings
from coach_pipeline.recipes.catalogue import all_recipes, find_recipe
from coach_pipeline.training import base_weights, runners
from coach_pipeline.training.images import exists, image_tag
from coach_pipeline.training.podman import gpu_options, podman, require_working
from coach_pipeline.training.sources import IMAGES
from coach_runtime.errors import CoachError, SetupError
from coach_runtime.models.backend import package_clash, probe_provider
from coach_runtime.models.devices import Device, choose_device, find_gpus, nvidia_smi

_MIN_FREE_GB = 10
# The first driver that runs each major version of CUDA.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
_MIN_CAPABILITY = 7.5  # CUDA 13 compiles for no older card.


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


def examine(home: Home) -> Iterator[Finding]:
    try:
        layers = [home.layer()]
        settings = merge_settings(layers)
        recipe = find_recipe(settings.model)
        merge_params(layers, recipe.params_type, recipe.name)
        yield Finding("settings", "ok", f"Home {home.folder}, model {settings.model}.")
    except CoachError as error:
        settings = Settings()
        yield Finding("settings", "error", str(error))

    try:
        device = choose_device(settings.device, settings.gpus)
        yield _gpu(device)
    except CoachError as error:
        device = choose_device("cpu")
        yield Finding("gpu", "error", str(error))
    yield attempt("driver", _driver, needed=bool(device.gpus))
    if device.gpus:
        yield attempt("gpu generation", _capabilities, device, needed=True)
    uses_podman = runners.uses_podman(settings)
    yield from _podman(settings, device, uses_podman)
    yield attempt("local runner", _torch, needed=not uses_podman)
    if clash := package_clash():
        yield Finding("onnx packages", "error", clash)
    else:
        yield Finding("onnx packages", "ok", "onnxruntime and onnxruntime-gpu do not clash.")
    needs_provider = not device.gpus or settings.device == "cuda"
    yield attempt("onnx runtime", probe_provider, device, needed=needs_provider)
    for name, recipe in all_recipes().items():
        if hub_id := recipe.base_model:
            found = base_weights.find_fetched(hub_id)
            missing = f"Not fetched yet: run `coach fetch-base {name}`."
            yield Finding(f"{name} weights", "ok" if found else "note", str(found or missing))
    yield attempt("disk", _free_space, home.folder, "coach clean", needed=False)
    yield from _fleet(home)


def _gpu(device: Device) -> Finding:
    if device.gpus:
        return Finding("gpu", "ok", f"Uses {','.join(device.gpus)} of: {'; '.join(find_gpus())}")
    message = f"Work runs on the CPU: {device.reason.rstrip('.')}."
    return Finding("gpu", "error" if device.fell_back else "note", message)


def _driver() -> str:
    """Check the driver against the CUDA that the image and ONNX Runtime were built for."""
    try:
        lines = nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader")
    except OSError:
        return "None is installed, and the CPU needs none."
    found = re.match(r"(\d+)\.[\d.]+", " ".join(lines))
    if not found:
        raise SetupError(f"nvidia-smi names no driver {lines}. Restart the machine, or install it.")
    # Major versions, since a driver runs every minor one.
    pins = (IMAGES / "requirements" / "cuda.txt").read_text()
    needs = {"the image": int(re.findall(r"^cuda-toolkit==(\d+)", pins, re.MULTILINE)[0])}
    with suppress(ImportError, AttributeError, ValueError):  # Not a GPU build.
        import onnxruntime

        needs["ONNX Runtime"] = int(onnxruntime.cuda_version.partition(".")[0])
    wanted = " and ".join(f"CUDA {major} for {user}" for user, major in needs.items())
    least = _FIRST_DRIVER.get(max(needs.values()), max(_FIRST_DRIVER.values()))
    if int(found[1]) < least:
        raise SetupError(
            f"Driver {found[0]} is too old to run {wanted}. Install driver {least} or later, or "
            "set device: cpu."
        )
    return f"{found[0]} runs {wanted}."


def _capabilities(device: Device) -> str:
    try:
        lines = nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")
    except OSError:
        return "Not known without nvidia-smi."
    used = {gpu: line for gpu, line in enumerate(lines) if str(gpu) in device.gpus}
    for gpu, capability in used.items():
        if re.fullmatch(r"\d+\.\d", capability) and float(capability) < _MIN_CAPABILITY:
            raise SetupError(
                f"GPU {gpu} has compute capability {capability}, and CUDA 13 needs "
                f"{_MIN_CAPABILITY}. Choose another with `gpus`, or set device: cpu."
            )
    return f"Compute capability {', '.join(used.values())}."


def _torch() -> str:
    return f"torch {runners.trainer_versions()['torch']}"


def _podman(settings: Settings, device: Device, needed: bool) -> Iterator[Finding]:
    container = attempt("podman", starts, needed=needed)
    yield container
    if facts := read_facts():
        host = facts["host"]
        is_rootless = host["security"]["rootless"]
        yield attempt("rootless", rootless, host, needed=needed and is_rootless)
        yield attempt("groups", groups, host, needed=False)
        yield attempt("cgroups", cgroups, host, needed=needed and bool(settings.memory))
        store = Path(facts["store"]["graphRoot"])
        yield attempt("podman's disk", _free_space, store, "podman image prune", needed=False)
        if container.status == "ok":
            yield attempt("selinux", selinux, host, needed=needed)
    if container.status == "ok":
        yield attempt("gpu in podman", cdi, device.gpus, needed=needed)
        image = settings.image or image_tag(find_recipe(settings.model), device.kind)
        yield attempt("image", _image, image, needed=False)


def _image(reference: str) -> str:
    if not exists(reference):
        raise SetupError(f"{reference} is not here yet. The first run gets it.")
    return reference


def _free_space(folder: Path, fix: str) -> str:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(nearest).free / 1e9
    if free < _MIN_FREE_GB:
        raise SetupError(f"Only {free:.1f} GB are free for {folder}. Run `{fix}`.")
    return f"{free:.0f} GB free."


def _fleet(home: Home) -> Iterator[Finding]:
    try:
        services = find_services(home)
    except CoachError as error:
        yield Finding("fleet", "error", str(error))
        return
    if not services:
        return
    yield attempt("postgresql", services.check_postgres, needed=True)
    redis = attempt("redis", services.check_redis, needed=True)
    yield redis
    if redis.status == "ok":
        yield attempt("shared home", require_the_fleets_home, home, services, needed=True)
        yield attempt("workers", _workers, services, needed=True)


def _workers(services: Services) -> str:
    from coach_pipeline.defs.fleet.worker import count_slots

    slots = count_slots(services)
    for queue in (GPU, CPU):
        if not slots[queue]:
            raise SetupError(f"Steps would wait for ever. Start `coach worker --queue {queue}`.")
    return f"{slots[GPU]} slot(s) for gpu steps, and {slots[CPU]} for cpu steps."


def starts() -> str:
    require_working()
    return f"{podman('--version').stdout.strip()} starts containers."


def read_facts() -> dict[str, Any] | None:
    """Return `podman info`, or None if podman is too broken to give it."""
    try:
        facts: dict[str, Any] = json.loads(podman("info", "--format=json").stdout)
    except (SetupError, ValueError):
        return None
    return facts


def rootless(host: dict[str, Any]) -> str:
    if not host["security"]["rootless"]:
        raise SetupError(
            "podman runs as root. That works, but an ordinary user is safer: run coach as one."
        )
    if len(host["idMappings"]["uidmap"] or ()) < 2:
        raise SetupError(
            "This user has no range of ids, so images cannot be unpacked. Run `sudo usermod "
            "--add-subuids 200000-265535 --add-subgids 200000-265535 $USER`, then "
            "`podman system migrate`."
        )
    return "Containers run without root."


def groups(host: dict[str, Any]) -> str:
    name = host["ociRuntime"]["name"]
    if host["security"]["rootless"] and name != "crun":
        raise SetupError(
            f"With {name}, a container lacks this user's other groups. If a dataset or the GPU is "
            "open only to one of those, use crun."
        )
    return "A container can read what this user can."


def selinux(host: dict[str, Any]) -> str:
    if not host["security"]["selinuxEnabled"]:
        return "Not in use."
    try:
        require_working("--security-opt=label=disable")
    except SetupError:
        raise SetupError(
            "A container without SELinux labels does not start, and coach never relabels a "
            "dataset. Install container-selinux, and see `sudo ausearch -m avc -ts recent`."
        ) from None
    return "On. coach's containers run without labels, so no dataset is relabelled."


def cgroups(host: dict[str, Any]) -> str:
    version = host["cgroupVersion"]
    if version == "v1" and host["security"]["rootless"]:
        raise SetupError(
            "With cgroups v1, rootless podman cannot apply `memory`. Boot with "
            "systemd.unified_cgroup_hierarchy=1."
        )
    if "memory" not in (host["cgroupControllers"] or ()):
        raise SetupError(
            "podman lacks the memory controller, so it cannot apply `memory`. Set `Delegate=memory "
            "pids cpu` under [Service] with `sudo systemctl edit user@.service`, and log in again."
        )
    return f"{version}, and `memory` can be applied."


def cdi(gpus: Sequence[str]) -> str:
    if not gpus:
        return "Not needed without a GPU."
    require_working(*gpu_options(gpus))
    return "CDI passes the GPU in."
