"""How podman is set up, from `podman info`."""

import json
from collections.abc import Sequence
from typing import Any

from coach_pipeline.training.podman import gpu_options, podman, require_working
from coach_runtime.errors import SetupError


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
