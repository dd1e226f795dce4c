"""What works on this machine. An error is something that would stop the home's next run."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from coach_pipeline.defs.fleet import queues
from coach_pipeline.defs.fleet.membership import require_the_fleets_home
from coach_pipeline.defs.fleet.services import Services, find_services
from coach_pipeline.doctor import containers, cuda
from coach_pipeline.doctor.findings import Finding, attempt
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import Settings, merge_params, merge_settings
from coach_pipeline.recipes.catalogue import all_recipes, find_recipe
from coach_pipeline.training import base_weights, runners
from coach_pipeline.training.images import exists, image_tag
from coach_runtime.errors import CoachError, SetupError
from coach_runtime.models.backend import probe_provider
from coach_runtime.models.devices import Device, choose_device, find_gpus
from coach_runtime.models.providers import package_clash

_MIN_FREE_GB = 10


def examine(home: Home) -> Iterator[Finding]:
    try:
        layers = [home.layer()]
        settings = merge_settings(layers)
        merge_params(layers, (recipe := find_recipe(settings.model)).params_type, recipe.name)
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
    yield attempt("driver", cuda.driver, needed=bool(device.gpus))
    if device.gpus:
        yield attempt("gpu generation", partial(cuda.capabilities, device), needed=True)
    uses_podman = runners.uses_podman(settings)
    yield from _podman(settings, device, uses_podman)
    yield attempt(
        "local runner",
        lambda: f"torch {runners.trainer_versions()['torch']}",
        needed=not uses_podman,
    )
    yield attempt("onnx packages", _one_package, needed=True)
    yield attempt(
        "onnx runtime",
        lambda: probe_provider(device),
        needed=not device.gpus or settings.device == "cuda",
    )
    for name, recipe in all_recipes().items():
        if hub_id := recipe.base_model:
            found = base_weights.find_fetched(hub_id)
            missing = f"Not fetched yet: run `coach fetch-base {name}`."
            yield Finding(f"{name} weights", "ok" if found else "note", str(found or missing))
    yield _disk("disk", home.folder, "Run `coach clean`.")
    yield from _fleet(home)


def _gpu(device: Device) -> Finding:
    if device.gpus:
        return Finding("gpu", "ok", f"Uses {','.join(device.gpus)} of: {'; '.join(find_gpus())}")
    message = f"Work runs on the CPU: {device.reason.rstrip('.')}."
    return Finding("gpu", "error" if device.fell_back else "note", message)


def _one_package() -> str:
    if clash := package_clash():
        raise SetupError(clash)
    return "onnxruntime and onnxruntime-gpu do not clash."


def _podman(settings: Settings, device: Device, needed: bool) -> Iterator[Finding]:
    yield (container := attempt("podman", containers.starts, needed=needed))
    if facts := containers.read_facts():
        host = facts["host"]
        is_rootless, limits = host["security"]["rootless"], bool(settings.memory)
        yield attempt("rootless", partial(containers.rootless, host), needed=needed and is_rootless)
        yield attempt("groups", partial(containers.groups, host), needed=False)
        yield attempt("cgroups", partial(containers.cgroups, host), needed=needed and limits)
        yield _disk("podman's disk", Path(facts["store"]["graphRoot"]), "Run `podman image prune`.")
        if container.status == "ok":
            yield attempt("selinux", partial(containers.selinux, host), needed=needed)
    if container.status == "ok":
        yield attempt("gpu in podman", partial(containers.cdi, device.gpus), needed=needed)
        image = settings.image or image_tag(find_recipe(settings.model), device.kind)
        yield attempt("image", partial(_image, image), needed=False)


def _image(reference: str) -> str:
    if not exists(reference):
        raise SetupError(f"{reference} is not here yet. The first run gets it.")
    return reference


def _disk(name: str, folder: Path, fix: str) -> Finding:
    def check() -> str:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        free = shutil.disk_usage(nearest).free / 1e9
        if free < _MIN_FREE_GB:
            raise SetupError(f"Only {free:.1f} GB are free for {folder}. {fix}")
        return f"{free:.0f} GB free."

    return attempt(name, check, needed=False)


def _fleet(home: Home) -> Iterator[Finding]:
    try:
        if not (services := find_services(home)):
            return
    except CoachError as error:
        yield Finding("fleet", "error", str(error))
        return
    yield attempt("postgresql", services.check_postgres, needed=True)
    yield (redis := attempt("redis", services.check_redis, needed=True))
    if redis.status == "ok":
        yield attempt("shared home", partial(require_the_fleets_home, home, services), needed=True)
        yield attempt("workers", partial(_workers, services), needed=True)


def _workers(services: Services) -> str:
    from coach_pipeline.defs.fleet.broker import count_slots

    slots = count_slots(services)
    for queue in (queues.GPU, queues.CPU):
        if not slots[queue]:
            raise SetupError(f"Steps would wait for ever. Start `coach worker --queue {queue}`.")
    return f"{slots[queues.GPU]} slot(s) for gpu steps, and {slots[queues.CPU]} for cpu steps."
