"""The two ways to start the trainer. Both keep the same contract."""

import csv
import io
import os
import sys
import uuid
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Protocol

from coach_pipeline.contract.events import Listener, Warned
from coach_pipeline.contract.job import BaseWeights, Job
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.training import images, leftovers, podman, sources
from coach_pipeline.training.base_weights import base_files
from coach_pipeline.training.context import Placement, RunContext, cache_folder, training_device
from coach_pipeline.training.environment import inherited_variables
from coach_runtime import files
from coach_runtime.errors import SetupError
from coach_runtime.models.devices import PCI_ORDER, VISIBLE, Device
from coach_runtime.storage import json_sha256

TRAINER_PACKAGES = ("torch", "transformers", "peft", "onnx", "onnxscript", "scipy")
_TRAINER_ENV = {
    **PCI_ORDER,
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",  # As load_pretrained does, for pinned images and others' recipes.
    "TORCH_DISABLE_NATIVE_JIT": "1",  # Or some CUDA operators need a C compiler at their first use.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # It warns of having no network, and of a flag that we need.
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Or glibc gives each freed tensor back to the kernel, and page faults take a fifth of the time.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
}


class Runner(Protocol):
    name: str
    digest: str
    trainer_key: str
    baked_base: BaseWeights | None
    is_first_release: bool
    context: RunContext

    def prepare(self, run: Path) -> None: ...

    def command(self, job: Job, run: Path) -> list[str]: ...

    def environment(self) -> Mapping[str, str] | None: ...

    def clean_up(self) -> None: ...


class PodmanRunner:
    name = "podman"

    def __init__(self, recipe: AnyRecipe, image: images.Image, context: RunContext) -> None:
        self._image, self.context = image, context
        self._owner = uuid.uuid4().hex
        self.digest = image.digest
        # What a pinned image holds is not known, so there every change counts.
        self.trainer_key = image.digest if context.image else sources.trainer_key(recipe)
        self.baked_base = image.baked_base
        self.is_first_release = image.is_first_release

    def prepare(self, run: Path) -> None:
        """A killed worker's container may still be on the device, or writing to this folder."""
        leftovers.remove_leftovers(self.context, about_to_use=run)

    def command(self, job: Job, run: Path) -> list[str]:
        context = self.context
        command = ["podman", "run", "--rm", "--interactive", "--init", "--pull=never"]
        command += [f"--name={context.container_name or f'coach-{self._owner[:12]}'}"]
        command += [f"--label=coach.owner={self._owner}", *leftovers.labels(context, run)]
        command += ["--network=none", "--read-only", "--cap-drop=all", "--shm-size=1g"]
        command += ["--http-proxy=false", "--log-driver=none", "--security-opt=no-new-privileges"]
        # Otherwise SELinux would have podman relabel the user's dataset.
        command += ["--security-opt=label=disable"]
        command += [f"--env={name}={value}" for name, value in _TRAINER_ENV.items()]
        command += ["--env=OMP_NUM_THREADS"]  # With no value, podman passes the host's, if set.
        if os.geteuid():
            command += ["--group-add=keep-groups"]  # For group shares and GPUs. runc ignores it.
        elif _are_another_users(job, run, cache_folder(context)):
            command += ["--cap-add=DAC_OVERRIDE"]  # Without it, root is refused as anyone is.
        if context.memory:
            command += [f"--memory={context.memory}", f"--memory-swap={context.memory}"]
        if job.device == "cuda":
            command += podman.gpu_options(training_device(context).gpus)

        command += [_mount(run, "/coach/run", writable=True)]
        command += [_mount(cache_folder(context), "/coach/cache", writable=True)]
        command += [_mount(run / job.file_name, f"/coach/run/{job.file_name}")]
        command += [_mount(run / files.DATASET, f"/coach/run/{files.DATASET}")]
        command += [_mount(Path(folder), f"/host{folder}") for folder in job.dataset_folders]
        base = images.BAKED_FOLDER
        if job.base and job.base.folder:
            base = "/coach/base"
            # File by file, as the hub's cache is made of links.
            weights = base_files(Path(job.base.folder))
            command += [_mount(path.resolve(), f"{base}/{path.name}") for path in weights]
        command += [self._image.id, "--run=/coach/run", "--cache=/coach/cache", "--host-root=/host"]
        command += [f"--job={job.file_name}"]
        return command + ([f"--base={base}"] if job.base else [])

    def environment(self) -> None:
        return None

    def clean_up(self) -> None:
        # By label, since a container that merely has the name may be someone else's.
        ours = podman.podman("ps", "--all", "--quiet", f"--filter=label=coach.owner={self._owner}")
        if ids := ours.stdout.split():
            podman.podman("rm", "--force", "--ignore", "--time=0", *ids)


def _are_another_users(job: Job, *folders: Path) -> bool:
    weights = base_files(Path(job.base.folder)) if job.base and job.base.folder else []
    mounted = [*folders, *weights, *map(Path, job.dataset_folders)]
    return any(path.stat().st_uid for path in mounted if path.exists())


def _mount(source: Path, target: str, writable: bool = False) -> str:
    """podman reads the option as CSV, so quoting keeps a comma in a path from adding to it."""
    option = io.StringIO()
    fields = ["type=bind", f"src={source}", f"dst={target}", *([] if writable else ["ro=true"])]
    csv.writer(option, lineterminator="").writerow(fields)
    return f"--mount={option.getvalue()}"


class LocalRunner:
    name = "local"
    baked_base: BaseWeights | None = None
    is_first_release = False

    def __init__(self, recipe: AnyRecipe, context: RunContext) -> None:
        self._extension, self.context = recipe.image.context, context
        versions = trainer_versions()
        self.digest = f"local:{json_sha256([sources.source_sha256(self._extension), versions])}"
        self.trainer_key = sources.trainer_key(recipe, versions)

    def prepare(self, run: Path) -> None:
        pass

    def command(self, job: Job, run: Path) -> list[str]:
        # -P, so that a file in the user's working folder cannot stand in for a library.
        command = [sys.executable, "-P", "-m", "coach_trainer", f"--run={run}"]
        command += [f"--job={job.file_name}", f"--cache={cache_folder(self.context)}"]
        return command + ([f"--base={job.base.folder}"] if job.base else [])

    def environment(self) -> dict[str, str]:
        paths = [sources.IMAGES, self._extension, os.environ.get("PYTHONPATH")]
        environment = inherited_variables() | _TRAINER_ENV
        environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        return environment | {VISIBLE: ",".join(training_device(self.context).gpus)}

    def clean_up(self) -> None:
        pass


def trainer_versions() -> dict[str, str]:
    try:
        return {package: metadata.version(package) for package in TRAINER_PACKAGES}
    except metadata.PackageNotFoundError as error:
        raise SetupError(
            f"The local runner needs {error.name}. Install podman, or coach's `train` extra: "
            "install coach again with [train]."
        ) from error


def uses_podman(where: RunContext | Placement) -> bool:
    return where.runner == "podman" or (where.runner == "auto" and podman.is_installed())


def choose_runner(recipe: AnyRecipe, context: RunContext, device: Device, emit: Listener) -> Runner:
    cache_folder(context).mkdir(parents=True, exist_ok=True)
    if uses_podman(context):
        image = images.ensure(recipe, device.kind, context.image, emit)
        return PodmanRunner(recipe, image, context)
    if context.runner == "auto":
        emit(Warned(message="podman is not installed, so the trainer runs as a local process."))
    if ignored := [name for name in ("memory", "image") if getattr(context, name)]:
        emit(Warned(message=f"The local runner ignores {' and '.join(ignored)}."))
    return LocalRunner(recipe, context)
