"""`coach init`, `coach doctor` and a worker's slots. A GPU, a mount or podman's answer is faked."""

import json
import os
import re
import socket
from pathlib import Path

import pytest
import yaml

from coach_pipeline import SetupError
from coach_pipeline.defs.fleet import membership, services
from coach_pipeline.defs.fleet.membership import gpu_slots
from coach_pipeline.doctor import checks
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import merge_params, merge_settings
from coach_pipeline.stages.project import Project
from coach_pipeline.triggers.attempts import inputs_of
from coach_runtime.locations import home_folder
from tests.support.helpers import ROOT, coach


def test_init_makes_a_home_that_is_found_from_inside_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.delenv("COACH_HOME")
    monkeypatch.chdir(tmp_path)
    assert f"export COACH_HOME='{tmp_path}/my line'" in coach("init", "my line").stdout
    monkeypatch.chdir(folder := tmp_path / "my line")
    assert home_folder() == folder
    workspace = yaml.safe_load((folder / "workspace.yaml").read_text())
    assert workspace == yaml.safe_load((ROOT / "workspace.yaml").read_text())

    settings = folder / "coach.yaml"
    settings.write_text(re.sub(r"(?m)^( *)# (?=\w+:)", r"\1", settings.read_text()))
    assert coach("init").exit_code == 0
    assert (Home().settings().cron, merge_settings([Home().layer()]).promote) == (
        "0 2 * * *",
        False,
    )
    assert merge_params([Home().layer()], Home().recipe(None).params_type).num_epochs == 10


def doctor(name):
    (found,) = (
        c for c in json.loads(coach("doctor", "--json").stdout)["checks"] if c["name"] == name
    )
    return found["status"], found["message"]


@pytest.mark.parametrize(
    ("answer", "status", "words"),
    [
        ("580.65.06", "ok", "CUDA 13 for the image"),
        ("550.54.14", "error", "Install driver 580 or later"),
        ("Failed to initialize NVML: Driver/library version mismatch", "error", "Restart"),
    ],
)
def test_doctor_holds_the_driver_against_cuda(tmp_path, monkeypatch, answer, status, words):
    (tool := tmp_path / "nvidia-smi").write_text(
        f'#!/bin/sh\n[ "$1" = -L ] && echo "GPU 0: Fake" || echo "{answer}"'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(checks, "probe_provider", str)
    found = doctor("driver")
    assert (found[0], words in found[1]) == (status, True)


def test_doctor_finds_two_onnxruntime_packages(tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    status, message = doctor("onnx packages")
    assert (status, "Uninstall both" in message) == ("error", True)


@pytest.mark.parametrize(
    ("check", "change", "fix"),
    [
        (checks.rootless, {"idMappings": {"uidmap": [{}]}}, "--add-subuids"),
        (checks.cgroups, {"cgroupVersion": "v1"}, "unified_cgroup_hierarchy"),
        (checks.cgroups, {"cgroupControllers": ["pids"]}, "Delegate=memory"),
    ],
)
def test_each_fault_of_rootless_podman_has_its_fix(check, change, fix):
    host = {"security": {"rootless": True}, "idMappings": {"uidmap": [{}, {}]}}
    host |= {"cgroupVersion": "v2", "cgroupControllers": ["memory", "pids"]}
    assert check(host)
    with pytest.raises(SetupError, match=fix):
        check(host | change)


@pytest.mark.podman
def test_doctor_reads_the_real_podman():
    names = {check["name"] for check in json.loads(coach("doctor", "--json").stdout)["checks"]}
    assert {"rootless", "selinux", "cgroups", "gpu in podman", "podman's disk", "disk"} <= names
    assert "without labels" in checks.selinux({"security": {"selinuxEnabled": True}})


def test_each_slot_has_a_gpu_of_its_own_whatever_the_settings_say(dataset, monkeypatch):
    assert [slot.gpu for slot in gpu_slots("w", range(4), [], None)] == [0, 1, 2, 3]
    assert [slot.gpu for slot in gpu_slots("w", range(4), [3, 1, 3], None)] == [3, 1]
    for chosen, count, cause in (([4], None, "no GPU 4"), ([0], 2, "1 at most")):
        with pytest.raises(SetupError, match=cause):
            gpu_slots("w", range(4), chosen, count)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    gpu_slots("w", range(4), [], None)[2].enter()
    assert Project(Home(), "parts", {"gpus": "0,1"}, dataset).context.gpus == "2"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2"


def test_a_mount_that_keeps_its_locks_to_itself_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(membership, "_MOUNTS", mounts := tmp_path / "mounts")
    mounts.write_text(
        "a / ext4 rw 0 0\nb /srv/a\\040b nfs local_lock=all 0 0\nc /srv/c nfs4 rw 0 0\n"
    )
    membership.require_shared_locks(Home(Path("/srv/c/home")))
    with pytest.raises(SetupError, match="local_lock=all"):
        membership.require_shared_locks(Home(Path("/srv/a b/home")))


@pytest.mark.fleet
@pytest.mark.parametrize(
    ("postgres", "cause"),
    [
        ("", "COACH_POSTGRES_URL is not set"),
        ("mysql://u:secret@127.0.0.1/x", "not a usable URL"),
        ("postgresql://u:secret/1@127.0.0.1/x", "not a usable URL"),
        ("postgres://u:secret@127.0.0.1:{port}/x", "Cannot use PostgreSQL at 127.0.0.1"),
    ],
)
def test_a_wrong_or_silent_service_is_named(monkeypatch, postgres, cause):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        monkeypatch.setenv(services.POSTGRES, postgres.format(port=port))
        monkeypatch.setenv(services.REDIS, f"redis://127.0.0.1:{port}")
        refused = coach("ui")
    assert (refused.exit_code, cause in refused.stderr, "secret" in refused.output) == (
        1,
        True,
        False,
    )


def test_a_command_without_the_services_does_not_run_beside_a_fleet(dataset, home):
    Home().fleet.mkdir(parents=True)
    with services.serving(Home()):
        assert "A fleet is at work" in coach("train", dataset).stderr
    assert not (home / "dagster").exists()


def test_a_fleets_schedule_sees_the_inputs_that_its_workers_saw(dataset, monkeypatch):
    Home().fleet.mkdir(parents=True)
    project = Project(Home(), "parts", {"runner": "podman"}, dataset)
    on_a_worker = inputs_of(project)
    monkeypatch.setattr("coach_runtime.models.devices.find_gpus", lambda: ["GPU 0"])
    monkeypatch.setattr("coach_pipeline.training.base_weights.find_fetched", lambda _: None)
    assert inputs_of(project) == on_a_worker
    assert inputs_of(Project(Home(), "parts", {"image": "other"}, dataset)) != on_a_worker
