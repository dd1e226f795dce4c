"""Short podman commands, what their failures mean, and containers that were left behind."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from coach_pipeline.contract.events import Listener
from coach_pipeline.training.context import RunContext, home_id
from coach_pipeline.training.process import LogTail, run_command
from coach_pipeline.training.run_folder import Run
from coach_runtime.errors import SetupError
from coach_runtime.models.devices import find_gpus

_CONTAINERS_CONF = "in containers.conf (or a file that CONTAINERS_CONF names)"
_WRITE_CDI = (
    "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`. For podman 4, with toolkit 1.19 "
    "or later, add `--feature-flag no-additional-gids-for-device-nodes`"
)
_SYMPTOMS = {
    "unresolvable CDI devices": "podman cannot find the GPU through CDI. Install NVIDIA's "
    f"container toolkit and run {_WRITE_CDI}. Or set device: cpu.",
    "stat nvidia.com/gpu": "This podman is too old to pass a GPU in. Install 4.1 or later.",
    "failed to stat CDI host device": f"A device in the CDI spec is gone. Run {_WRITE_CDI}.",
    "cgroups in hybrid mode": "crun does not support this machine's cgroups. Install runc and set "
    f'`runtime = "runc"` under [engine] {_CONTAINERS_CONF}.',
    "rlimit": "podman's default limits are above this machine's. Set `default_ulimits = "
    '["nofile=20000:20000", "nproc=32768:32768"]`, or no more than `ulimit -Hn` and `ulimit -Hu`, '
    f"under [containers] {_CONTAINERS_CONF}.",
    "catatonit": "podman lacks its init program. Install the catatonit package.",
    "newuidmap": "Rootless podman needs the uidmap package and a range in /etc/subuid.",
    "is already in use": "Another container has this name. Remove it or choose another name.",
    "no space left on device": "podman's disk is full. Free some, such as by `podman image prune`.",
}
_HOME = "coach.home"
_FOLDER = "coach.folder"
_CHECKPOINT_SECONDS = 10


def is_installed() -> bool:
    return shutil.which("podman") is not None


def diagnose(output: str) -> str | None:
    return next((fix for sign, fix in _SYMPTOMS.items() if sign.lower() in output.lower()), None)


def gpu_options(gpus: Sequence[str]) -> list[str]:
    """Pass the GPUs in by CDI, since `--gpus all` succeeds even when it passes no GPU."""
    # Under WSL, `all` is the only name that the CDI file has.
    are_all = set(gpus) == {str(index) for index in range(len(find_gpus()))}
    return [f"--device=nvidia.com/gpu={gpu}" for gpu in (["all"] if gpus and are_all else gpus)]


def podman(*arguments: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["podman", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
            check=False,
        )
    except FileNotFoundError as error:
        raise SetupError("podman is not installed. Install it, or set runner: local.") from error
    except subprocess.TimeoutExpired as error:
        raise SetupError(
            f"`podman {arguments[0]}` did not answer in two minutes. Check `podman info`."
        ) from error


def require_working(*options: str) -> None:
    """Start a container with no image. All is well if only the command is found wanting."""
    with tempfile.TemporaryDirectory() as empty:
        result = podman("run", "--rm", "--network=none", *options, "--rootfs", empty, "/absent")
    if "/absent" not in result.stderr:
        fix = diagnose(result.stderr) or "Fix it until `podman run` works."
        raise SetupError(
            f"podman is installed but cannot start a container. {fix} To do without it, set "
            f"runner: local.\n\npodman said: {result.stderr.strip()[-1000:]}"
        )


def follow(command: Sequence[str], failure: str, emit: Listener) -> None:
    """Stream a slow command's output. If it fails, raise `failure` with the end of its log."""
    tail = LogTail()
    if run_command(command, emit, observe=tail.note):
        raise SetupError(tail.after(f"{failure} {diagnose(str(tail)) or ''}".strip()))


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
