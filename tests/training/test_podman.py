"""The container's life and its faults, with real podman."""

import asyncio
import dataclasses
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from coach_pipeline import (
    CocoRoboflow,
    OwlVit,
    OwlVitParams,
    RunContext,
    SetupError,
    Step,
    TokenPairs,
    Trainer,
    TrainerImage,
    TrainingError,
    Trm,
    TrmParams,
)
from coach_pipeline.contract.events import ignore
from coach_pipeline.training import images, podman, process
from coach_pipeline.training.run_folder import Run
from coach_runtime.errors import Interrupted
from coach_runtime.models import devices
from tests.support.helpers import TINY_TRM, coach, containers, run, wait_until

pytestmark = pytest.mark.podman
ENDLESS = TINY_TRM | {"num_epochs": 10**6, "log_interval": 1}


@pytest.fixture
def name():
    name = f"coach-test-{uuid.uuid4().hex[:8]}"
    yield name
    assert not containers(name)


@pytest.fixture
def start(tmp_path, dataset, small_owlvit, name):
    def start(fault=None, data=dataset, folder="run", **options):
        image = TrainerImage(fault, Path(__file__).parent / "faulty")
        recipe = dataclasses.replace(OwlVit, name="faulty", image=image) if fault else OwlVit
        context = RunContext(tmp_path / folder, container_name=name, runner="podman", **options)
        params = OwlVitParams(
            checkpoint=small_owlvit, image_size=64, num_epochs=10**6, early_stop_patience=0
        )
        return Trainer().train(recipe, CocoRoboflow.validate(data), context, params)

    return start


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("segfault", "crashed with exit status 139"),
        ("hog", "ran out of memory. Lower batch_size"),
        ("empty-handed", "exited with 0 but without these artifacts whole: model.pt"),
        ("torn", "exited with 0 but without these artifacts whole: model.pt"),
        ("unfinished", "without a `finished` event"),
    ],
)
def test_a_fault_gives_its_cause_and_the_end_of_the_log(start, tmp_path, fault, cause, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    with pytest.raises(TrainingError, match=f"(?s){cause}.*the last thing that it said"):
        list(start(fault, memory="200m"))
    assert not Run(tmp_path / "run").is_trained
    assert not list(here.iterdir())


def test_the_container_is_confined_whatever_the_folders_name(start, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    odd = dataset.rename(tmp_path / 'a,ro=false:"b" $(c)')
    seen = next(event for event in start("curious", odd) if event.type == "seen")
    assert seen.writable == ["/coach/run/x", "/coach/cache/x"]
    assert (seen.images, seen.networks, int(seen.capabilities, 16)) == (5, ["lo"], 0)
    assert "hf_secret" not in str(seen.environment)
    assert (tmp_path / "run" / "x").stat().st_uid == os.getuid()


def test_leaving_the_loop_stops_the_container_with_a_checkpoint(sudoku, name, tmp_path):
    context = RunContext(tmp_path / "run", container_name=name, runner="podman")
    events = Trainer().train(Trm, TokenPairs.validate(sudoku), context, TrmParams(**ENDLESS))
    for event in events:
        if isinstance(event, Step):
            assert containers(name)
            break
    assert not containers(name)
    assert next(e.step for e in events if isinstance(e, Step)) > 1


@pytest.mark.parametrize("leave", ["break", "cancel"])
def test_leaving_an_async_loop_stops_a_container_that_is_silent(start, name, leave):
    async def main():
        async def consume():
            async for event in start("curious"):
                if event.type == "seen":
                    assert containers(name)
                    if leave == "break":
                        break
                    asyncio.get_running_loop().call_later(0.5, task.cancel)

        task = asyncio.create_task(consume())
        await asyncio.wait([task])
        assert task.cancelled() if leave == "cancel" else task.result() is None
        await asyncio.to_thread(wait_until, lambda: not containers(name))

    asyncio.run(main())


def test_a_container_that_ignores_the_stop_is_killed(start, name, monkeypatch):
    monkeypatch.setattr(process, "STOP_SECONDS", 1)
    assert any(event.type == "deaf" and containers(name) for event in start("deaf"))


def test_a_silent_container_is_stopped(start, monkeypatch):
    monkeypatch.setattr(process, "STOP_SECONDS", 1)
    with pytest.raises(Interrupted, match="said nothing for 3 seconds"):
        list(start("deaf", silence_seconds=3))


def test_only_this_homes_leftover_containers_are_removed(home, tmp_path, name):
    image = images.ensure(OwlVit, "cpu", None, ignore).id
    ours, theirs = RunContext("."), RunContext(".", cache_dir=tmp_path / "another home")
    owners = {"left": ours, "working": ours, "foreign": theirs}
    for role, context in owners.items():
        labels = podman.labels(context, tmp_path / f"{role}, 'é'")
        options = ["--detach", "--rm", "--init", "--network=none", "--entrypoint=sleep", *labels]
        assert not run("podman", "run", f"--name={name}-{role}", *options, image, 600).returncode
    try:
        with Run(tmp_path / "working, 'é'").locked():
            assert coach("clean").exit_code == 0
        assert [role for role in owners if containers(f"{name}-{role}")] == ["working", "foreign"]
    finally:
        run("podman", "rm", "--force", "--time=0", *containers(name))


def test_a_killed_host_leaves_no_container(sudoku, name, tmp_path):
    script = f"""if True:
        from coach_pipeline import *
        context = RunContext({str(tmp_path / "run")!r}, container_name={name!r}, runner="podman")
        dataset = TokenPairs.validate({str(sudoku)!r})
        for event in Trainer().train(Trm, dataset, context, TrmParams(**{ENDLESS!r})):
            if isinstance(event, Step):
                print(event.step, flush=True)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as host:
        assert host.stdout.readline() == b"1\n"
        host.kill()
    wait_until(lambda: not containers(name))
    assert (tmp_path / "run" / "checkpoint.pt").exists()


def test_two_runs_never_share_a_folder_and_another_container_is_left_alone(start, name):
    first = iter(start("curious"))
    next(event for event in first if event.type == "seen")
    with pytest.raises(TrainingError, match="Another run is at work"):
        list(start("curious"))
    with pytest.raises(SetupError, match="Another container has this name"):
        list(start("curious", folder="other"))
    assert containers(name)
    first.close()


@pytest.mark.skipif(bool(devices.find_gpus()), reason="this machine has a GPU")
def test_a_gpu_that_cdi_cannot_pass_is_an_error_with_the_fix(start, monkeypatch):
    image = images.ensure(OwlVit, "cpu", None, ignore).reference
    monkeypatch.setattr(devices, "find_gpus", lambda: ["GPU 0"])
    with pytest.raises(SetupError, match="nvidia-ctk cdi generate"):
        list(start(image=image))


def test_an_image_without_the_contracts_label_is_refused_by_name(start, name, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/Containerfile").write_text(f"FROM scratch\nCOPY Containerfile /{name}")
    tag = f"localhost/{name}"
    images.build_folder(tmp_path / "old", tag, ignore)
    try:
        with pytest.raises(SetupError, match=f"{tag} has no label coach.contract.*Unset `image`"):
            list(start(image=tag))
    finally:
        run("podman", "rmi", tag)


def test_a_broken_podman_is_an_error_and_doctor_gives_the_fix(start, tmp_path, monkeypatch):
    assert coach("doctor").exit_code == 0
    settings = (
        Path(os.environ.get("CONTAINERS_CONF", "/dev/null")).read_text().split("[engine]")[1:]
    )
    broken = tmp_path / "containers.conf"
    broken.write_text(
        "[engine]".join(
            ['[containers]\ndefault_ulimits=["nofile=4000000000:4000000000"]\n', *settings]
        )
    )
    with monkeypatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(broken))
        doctor = coach("doctor")
        with pytest.raises(SetupError, match="default_ulimits"):
            list(start())
    assert doctor.exit_code == 1
    assert "default_ulimits" in doctor.stdout
