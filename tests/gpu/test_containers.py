"""The runner's own options, given to the real podman. The host's programs stand in for an image."""

import os
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from coach_pipeline import RunContext, SetupError, TrmParams
from coach_pipeline.contract.events import ignore
from coach_pipeline.doctor import checks
from coach_pipeline.training import podman
from coach_pipeline.training.context import cache_folder
from coach_pipeline.training.images import Image
from coach_pipeline.training.run_folder import Run
from coach_pipeline.training.runners import JobRequest, Program, command_line
from tests.support.helpers import run
from tests.support.sessions import make_session

pytestmark = [pytest.mark.podman, pytest.mark.mounts]


@pytest.fixture
def in_container(tmp_path, sudoku):
    """Runs a command where the trainer would."""
    session = make_session(tmp_path / "run", TrmParams(), dataset=sudoku)
    (root := tmp_path / "root").mkdir()
    programs = [f"--volume={p}:{p}:ro" for p in ("/usr", "/lib", "/lib64") if Path(p).exists()]

    def start(*command, gpus="all", **changes):
        job, context = session.job.model_copy(update=changes), RunContext(session.run, gpus=gpus)
        job.write(session.run / job.file_name)
        cache_folder(context).mkdir(parents=True, exist_ok=True)
        program = Program("podman", "", "", Image("", "IMAGE", "", {}))
        options = command_line(JobRequest(job, Run(session.run), context, program, ignore))
        return run(*options[: options.index("IMAGE")], *programs, "--rootfs", root, *command)

    return start


@pytest.fixture
def write_cdi(tmp_path, program, two_cards):
    """Only podman sees the file, through a mount of its own. Each card is really /dev/null."""
    (folder := tmp_path / "etc/cdi").mkdir(parents=True)
    (work := tmp_path / "work").mkdir()
    layers = f"lowerdir=/etc,upperdir={folder.parent},workdir={work}"
    inside = f'mount -t overlay -o {layers} none /etc && exec "$0" "$@"'
    real = shutil.which("podman")
    program("podman", f'exec unshare --mount sh -c {shlex.quote(inside)} {real} "$@"')

    def write(version="0.5.0", host_path="/dev/null", **edits):
        nodes = [{"path": f"/dev/nvidia{gpu}", "hostPath": host_path} for gpu in range(2)]
        devices = [
            {"name": name, "containerEdits": {"deviceNodes": some, **edits}}
            for name, some in {"0": nodes[:1], "1": nodes[1:], "all": nodes}.items()
        ]
        spec = {"cdiVersion": version, "kind": "nvidia.com/gpu", "devices": devices}
        (folder / "nvidia.yaml").write_text(yaml.safe_dump(spec))

    return write


@pytest.mark.parametrize(("gpus", "nodes"), [("all", ["nvidia0", "nvidia1"]), ("1", ["nvidia1"])])
def test_cdi_passes_in_the_chosen_cards_and_no_other(write_cdi, in_container, gpus, nodes):
    write_cdi()
    listed = in_container("ls", "/dev", gpus=gpus, device="cuda")
    assert [name for name in listed.stdout.split() if "nvidia" in name] == nodes, listed.stderr


def test_a_cdi_file_that_podman_4_cannot_parse_gets_the_flag_that_fixes_it(write_cdi):
    if int(podman.podman("version", "--format={{.Client.Version}}").stdout.split(".")[0]) > 4:
        pytest.skip("this podman may know additionalGids")
    write_cdi("0.7.0", additionalGids=[44])
    with pytest.raises(SetupError, match="--feature-flag no-additional-gids-for-device-nodes"):
        checks.cdi(["1"])
    write_cdi()
    assert checks.cdi(["1"]) == "CDI passes the GPU in."


def test_a_cdi_file_whose_device_is_gone_is_named(write_cdi):
    write_cdi(host_path="/dev/gone")
    with pytest.raises(
        SetupError, match=r"A device in the CDI spec is gone\. Run `sudo nvidia-ctk"
    ):
        checks.cdi(["0", "1"])


@pytest.mark.parametrize("owner", [0, 1234])
def test_root_reads_another_users_dataset_and_otherwise_has_no_capability(
    in_container, tmp_path, owner
):
    (share := tmp_path / "share").mkdir(0o750)
    (share / "labels").write_text("read\n")
    os.chown(share, owner, owner)
    command = "grep", "-h", "read$\\|CapEff", f"/host{share}/labels", "/proc/self/status"
    said = in_container(*command, dataset_folders=[str(share)]).stdout.split()
    assert (said[0], int(said[-1], 16)) == ("read", 0b10 if owner else 0)


def test_an_ordinary_users_container_is_asked_to_keep_their_groups(in_container, monkeypatch):
    """Only crun honours that, so doctor says when another runtime is in use."""
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    done = in_container("true")
    assert (done.returncode, "--group-add=keep-groups" in done.args) == (0, True)
    with pytest.raises(SetupError, match="use crun"):
        checks.groups({"security": {"rootless": True}, "ociRuntime": {"name": "runc"}})
