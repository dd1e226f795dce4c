"""Runs the trainer for one job, in a container or as a local process, and checks what it left."""

import csv
import io
import os
import re
import signal
import sys
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

from coach_pipeline.contract.events import Artifact, Event, Failed, Finished, Listener, Warned
from coach_pipeline.contract.job import Job
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.training import device_queue, images, podman, sources
from coach_pipeline.training.base_weights import base_files
from coach_pipeline.training.context import Placement, RunContext, cache_folder, training_device
from coach_pipeline.training.process import LogTail, run_command
from coach_pipeline.training.run_folder import Run
from coach_runtime import errors, files
from coach_runtime.models.devices import PCI_ORDER, VISIBLE, Device, cpu_quota, usable_cores
from coach_runtime.storage import altered_files, json_sha256

_REQUIRED = {"train": files.WEIGHTS, "export": files.ONNX}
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
# A local trainer inherits only these variables, as all others may be secrets.
_INHERITED_NAMES = (
    # Programs, modules and shared libraries.
    "PATH VIRTUAL_ENV CONDA_PREFIX PYTHONHOME PYTHONUSERBASE PYTHONNOUSERSITE PYTHONHASHSEED "
    "PYTHONWARNINGS LD_LIBRARY_PATH LD_PRELOAD "
    # The account and its locale.
    "HOME USER LOGNAME LANG LANGUAGE TZ PYTHONUTF8 PYTHONIOENCODING "
    # Temporary and cache folders.
    "TMPDIR TEMP TMP XDG_CACHE_HOME HF_HOME HF_HUB_CACHE TORCH_HOME TORCH_EXTENSIONS_DIR "
    "TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR PYTHONPYCACHEPREFIX PYTHONDONTWRITEBYTECODE "
    # The compilers that torch.compile calls.
    "CC CXX CPATH LIBRARY_PATH TRITON_PTXAS_PATH TRITON_LIBCUDA_PATH TORCHINDUCTOR_COMPILE_THREADS "
    # GPUs and debugging. Neither NVIDIA_ nor TORCH is a safe prefix: both also name accounts.
    "NVIDIA_VISIBLE_DEVICES NVIDIA_DRIVER_CAPABILITIES NVIDIA_TF32_OVERRIDE TORCH_CUDA_ARCH_LIST "
    "TORCH_LOGS TORCH_DISTRIBUTED_DEBUG ORT_DISABLE_TELEMETRY"
)
_INHERITED_PREFIXES = (
    "LC_ "
    # GPUs, and how processes reach each other.
    "CUDA_ CUBLAS_ CUDNN_ PYTORCH_ NCCL_ TORCH_NCCL_ GLOO_ "
    # Threads, maths libraries and the allocator.
    "OMP_ GOMP_ KMP_ MKL_ OPENBLAS_ NVPL_ ONEDNN_ DNNL_ ATEN_ MALLOC_"
)
_SECRET = re.compile("TOKEN|SECRET|PASSWORD|KEY")


@dataclass(frozen=True)
class Program:
    """The trainer's code and libraries: those of an image, or else this machine's."""

    runner: str
    digest: str
    key: str  # Changes when the trainer may give other results.
    image: images.Image | None = None
    python_path: Path | None = None  # Of another package's trainer, where there is no image.


@dataclass(frozen=True)
class JobRequest:
    """One job, and all that a runner needs to start it."""

    job: Job
    run: Run
    context: RunContext
    program: Program
    emit: Listener
    stop: threading.Event | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class JobResult:
    results: dict[str, Any] | None = None
    artifacts: dict[str, str] = field(default_factory=dict)  # Each file's SHA-256, by its name.


class Runner(Protocol):
    def run(self, request: JobRequest) -> JobResult:
        """Do the job, give each event to `request.emit`, and leave nothing running."""


class DefaultRunner:
    """The runner outside Dagster."""

    def run(self, request: JobRequest) -> JobResult:
        try:
            return execute(command_line(request), request, request.emit)
        finally:
            clean_up(request)


def find_program(recipe: AnyRecipe, context: RunContext, device: Device, emit: Listener) -> Program:
    """Find the trainer that the context asks for. A missing image is built or pulled."""
    cache_folder(context).mkdir(parents=True, exist_ok=True)
    if uses_podman(context):
        image = images.ensure(recipe, device.kind, context.image, emit)
        images.require_contract(image)
        # What a pinned image holds is not known, so there every change counts.
        key = image.digest if context.image else sources.trainer_key(recipe)
        return Program("podman", image.digest, key, image)
    if context.runner == "auto":
        emit(Warned(message="podman is not installed, so the trainer runs as a local process."))
    if ignored := [name for name in ("memory", "image") if getattr(context, name)]:
        emit(Warned(message=f"The local runner ignores {' and '.join(ignored)}."))
    versions = trainer_versions()
    digest = json_sha256([sources.source_sha256(recipe.image.context), versions])
    key = sources.trainer_key(recipe, versions)
    return Program("local", f"local:{digest}", key, python_path=recipe.image.context)


def uses_podman(where: RunContext | Placement) -> bool:
    return where.runner == "podman" or (where.runner == "auto" and podman.is_installed())


def trainer_versions() -> dict[str, str]:
    try:
        return {package: metadata.version(package) for package in TRAINER_PACKAGES}
    except metadata.PackageNotFoundError as error:
        raise errors.SetupError(
            f"The local runner needs {error.name}. Install podman, or coach's `train` extra: "
            "install coach again with [train]."
        ) from error


def command_line(request: JobRequest) -> list[str]:
    """Return the command that starts the trainer. Nothing is started or written."""
    job = request.job
    if image := request.program.image:
        command = ["podman", "run", *_container_options(request), *_mounts(request), image.id]
        command += ["--run=/coach/run", "--cache=/coach/cache", "--host-root=/host"]
        base = "/coach/base" if _weight_files(job) else images.BAKED_FOLDER
    else:
        # -P, so that a file in the user's working folder cannot stand in for a library.
        command = [sys.executable, "-P", "-m", "coach_trainer"]
        command += [f"--run={request.run.folder}", f"--cache={cache_folder(request.context)}"]
        base = str(job.base and job.base.folder)
    command += [f"--job={job.file_name}"]
    return [*command, f"--base={base}"] if job.base else command


def execute(command: Sequence[str], request: JobRequest, emit: Listener) -> JobResult:
    """Run the command to its end, and keep its events in the run's folder.

    Raise unless it exits with 0, after a `finished` event, and its artifacts' hashes match.
    """
    folder = request.run.folder
    in_container = bool(request.program.image)
    if in_container:
        # A killed worker's container may still be on the device, or writing to this folder.
        podman.remove_leftovers(request.context, about_to_use=folder)
    request.job.write(folder / request.job.file_name)
    result = JobResult()
    failures: list[Failed] = []
    tail = LogTail()
    with (folder / files.EVENTS).open("a", encoding="utf-8", buffering=1) as log:

        def observe(event: Event) -> None:
            log.write(event.model_dump_json() + "\n")
            tail.note(event)
            if isinstance(event, Artifact):
                result.artifacts[event.name] = event.sha256
            elif isinstance(event, Finished):
                result.results = event.results
            elif isinstance(event, Failed):
                failures.append(event)

        try:
            status = run_command(
                command,
                emit,
                observe=observe,
                env=None if in_container else _trainer_environment(request),
                # When memory runs out, podman's monitor leaves a file named `oom` there.
                cwd=folder if in_container else None,
                stop=request.stop,
                has_lifeline=True,
                silence_seconds=request.context.silence_seconds,
                # Nothing finds an orphaned process, so the next run waits for it to end.
                pass_fds=() if in_container else device_queue.held_files(),
            )
        except errors.Interrupted as error:
            observe(Failed(message=str(error), error="Interrupted"))
            raise
        fault = None if failures else _find_fault(request, result, status, str(tail))
        if fault:
            observe(fault)
    if failures:
        first = failures[0]  # Other processes fail because of it.
        kind = errors.BY_NAME.get(first.error, errors.TrainingError)
        raise kind(f"{tail.after(first.message)}\n\nThe whole log is {folder / files.EVENTS}")
    return result


def clean_up(request: JobRequest) -> None:
    """Remove the job's container, if it is still there, and any half-written files."""
    if request.program.image:
        # By label, since a container that merely has the name may be someone else's.
        ours = podman.podman("ps", "--all", "--quiet", f"--filter=label=coach.owner={request.id}")
        if ids := ours.stdout.split():
            podman.podman("rm", "--force", "--ignore", "--time=0", *ids)
    request.run.remove()


def local_environment(program: Program, context: RunContext) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if _is_inherited(name)}
    paths = [sources.IMAGES, program.python_path, os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    environment[VISIBLE] = ",".join(training_device(context).gpus)
    return environment | _TRAINER_ENV


def _trainer_environment(request: JobRequest) -> dict[str, str]:
    return local_environment(request.program, request.context) | _thread_limit(request)


def _is_inherited(name: str) -> bool:
    if name in _INHERITED_NAMES.split():
        return True
    return name.startswith(tuple(_INHERITED_PREFIXES.split())) and not _SECRET.search(name)


def _thread_limit(request: JobRequest) -> dict[str, str]:
    """Return the user's limit on the trainer's threads, or the one that a CPU quota calls for."""
    threads = os.environ.get("OMP_NUM_THREADS")
    if not threads and cpu_quota():  # PyTorch would start one for every core of the host.
        threads = str(max(usable_cores() // request.job.processes, 1))
    return {"OMP_NUM_THREADS": threads} if threads else {}


def _container_options(request: JobRequest) -> list[str]:
    context = request.context
    options = ["--rm", "--interactive", "--init", "--pull=never"]
    options += [f"--name={context.container_name or f'coach-{request.id[:12]}'}"]
    options += [f"--label=coach.owner={request.id}", *podman.labels(context, request.run.folder)]
    options += ["--network=none", "--read-only", "--cap-drop=all", "--shm-size=1g"]
    options += ["--http-proxy=false", "--log-driver=none", "--security-opt=no-new-privileges"]
    options += ["--security-opt=label=disable"]  # Or SELinux has podman relabel the dataset.
    options += [f"--env={name}={value}" for name, value in _TRAINER_ENV.items()]
    options += [f"--env={name}={value}" for name, value in _thread_limit(request).items()]
    if os.geteuid():
        options += ["--group-add=keep-groups"]  # For group shares and GPUs. runc ignores it.
    elif _mounts_other_users_files(request):
        options += ["--cap-add=DAC_OVERRIDE"]  # Without it, root is refused as anyone is.
    if context.memory:
        options += [f"--memory={context.memory}", f"--memory-swap={context.memory}"]
    if request.job.device == "cuda":
        options += podman.gpu_options(training_device(context).gpus)
    return options


def _mounts(request: JobRequest) -> list[str]:
    run = request.run.folder
    orders = (request.job.file_name, files.DATASET)
    return [
        _mount(run, "/coach/run", writable=True),
        _mount(cache_folder(request.context), "/coach/cache", writable=True),
        *(_mount(run / name, f"/coach/run/{name}") for name in orders),
        *(_mount(Path(folder), f"/host{folder}") for folder in request.job.dataset_folders),
        # File by file, as the hub's cache is made of links.
        *(_mount(f.resolve(), f"/coach/base/{f.name}") for f in _weight_files(request.job)),
    ]


def _mount(source: Path, target: str, writable: bool = False) -> str:
    fields = ["type=bind", f"src={source}", f"dst={target}", *([] if writable else ["ro=true"])]
    # podman reads the option as CSV, so quoting keeps a comma in a path from adding to it.
    option = io.StringIO()
    csv.writer(option, lineterminator="").writerow(fields)
    return f"--mount={option.getvalue()}"


def _weight_files(job: Job) -> list[Path]:
    return base_files(Path(job.base.folder)) if job.base and job.base.folder else []


def _mounts_other_users_files(request: JobRequest) -> bool:
    mounted = [request.run.folder, cache_folder(request.context), *_weight_files(request.job)]
    mounted += map(Path, request.job.dataset_folders)
    return any(path.stat().st_uid for path in mounted if path.exists())


def _find_fault(request: JobRequest, result: JobResult, status: int, log: str) -> Failed | None:
    # podman 4 does not mark a container as OOMKilled, so SIGKILL is the only sign.
    if status in (128 + signal.SIGKILL, -signal.SIGKILL):
        return Failed(
            message="The trainer was killed (exit 137), most likely because it ran out of memory. "
            "Lower batch_size, or give it more with the `memory` setting.",
            error="Interrupted",
        )
    if status in (125, 126, 127) and request.program.image:
        if fix := podman.diagnose(log):
            return Failed(message=f"The container did not start. {fix}", error="SetupError")
        return Failed(message="podman lost the container. Run `coach doctor`.", error="Interrupted")
    if status:
        return Failed(
            message=f"The trainer crashed with exit status {status} and did not say why. Run "
            "`coach doctor`, then start the run again: it goes on from its last checkpoint.",
            error="Interrupted",
        )
    required = [_REQUIRED[step] for step in request.job.steps]
    missing = [name for name in required if name not in result.artifacts]
    missing += altered_files(request.run.folder, result.artifacts)
    if missing or result.results is None:
        lack = f"these artifacts whole: {', '.join(missing)}" if missing else "a `finished` event"
        return Failed(
            message=f"The trainer exited with 0 but without {lack}. Check the disk and any pinned "
            "`image`, and start the run again."
        )
    return None
