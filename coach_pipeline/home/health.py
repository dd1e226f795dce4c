"""What works on this machine. An error is something that would stop the home's next run."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from coach_pipeline.contract.errors import CoachError, SetupError
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import Settings, merge_params, merge_settings
from coach_pipeline.inference.session import probe_provider
from coach_pipeline.machine import choose_device, find_gpus
from coach_pipeline.models.catalogue import all_recipes, find_recipe
from coach_pipeline.training import podman, runners, weights
from coach_pipeline.training.image_build import exists, image_tag

_LEAST_FREE_GB = 10


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "note", "error"]
    message: str


def _try(name: str, check: Callable[[], str], *, needed: bool) -> Finding:
    try:
        return Finding(name, "ok", check())
    except CoachError as error:
        return Finding(name, "error" if needed else "note", str(error))


def examine(home: Home) -> Iterator[Finding]:
    try:
        layers = [home.layer()]
        settings = merge_settings(layers)
        merge_params(layers, find_recipe(settings.model).params_type)
        yield Finding("settings", "ok", f"Home {home.folder}, model {settings.model}.")
    except CoachError as error:
        settings = Settings()
        yield Finding("settings", "error", str(error))

    gpus = find_gpus()
    variant = "cuda" if gpus and settings.device != "cpu" else "cpu"
    yield _try(
        "gpu", lambda: "; ".join(gpus) or _no_gpu(settings), needed=settings.device == "cuda"
    )
    uses_podman = runners.uses_podman(settings)
    yield (container := _try("podman", _podman, needed=uses_podman))
    if container.status == "ok":
        if gpus:
            yield _try("gpu in podman", _cdi, needed=uses_podman and variant == "cuda")
        image = settings.image or image_tag(find_recipe(settings.model), variant)
        yield _try("image", lambda: _image(image), needed=False)
    yield _try(
        "local runner",
        lambda: f"torch {runners.trainer_versions()['torch']}",
        needed=not uses_podman,
    )
    yield _try(
        "onnx runtime",
        lambda: probe_provider(variant),
        needed=variant == "cpu" or settings.device == "cuda",
    )
    for name, recipe in all_recipes().items():
        if hub_id := recipe.base_model:
            found = weights.find_fetched(hub_id)
            missing = f"Not fetched yet: run `coach fetch-base {name}`."
            yield Finding(f"{name} weights", "ok" if found else "note", str(found or missing))
    yield _try("disk", lambda: _disk(home), needed=False)


def _no_gpu(settings: Settings) -> str:
    raise SetupError(f"Work runs on the CPU: {choose_device(settings.device).reason}.")


def _podman() -> str:
    podman.require_working()
    return f"{podman.podman('--version').stdout.strip()} starts containers."


def _cdi() -> str:
    podman.require_working("--device=nvidia.com/gpu=all")
    return "CDI passes the GPU in."


def _image(reference: str) -> str:
    if not exists(reference):
        raise SetupError(f"{reference} is not here yet. The first run gets it.")
    return reference


def _disk(home: Home) -> str:
    folder = next(path for path in (home.folder, *home.folder.parents) if path.exists())
    free = shutil.disk_usage(folder).free / 1e9
    if free < _LEAST_FREE_GB:
        raise SetupError(f"Only {free:.1f} GB are free for {home.folder}. Run `coach clean`.")
    return f"{free:.0f} GB free."
