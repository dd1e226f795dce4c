"""The queue for a device. There is no GPU here, so its name alone is faked."""

import os
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from coach_pipeline import RunContext, SetupError, TrainingError
from coach_pipeline.contract.events import Notice, ignore
from coach_pipeline.stages.trainer import EventStream
from coach_pipeline.training import device_queue
from coach_runtime.models import devices

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture(autouse=True)
def queue(monkeypatch):
    """A queue of the test's own, in a folder that is shared as /tmp is."""
    with TemporaryDirectory() as shared:
        Path(shared).chmod(0o1777)
        monkeypatch.setattr(device_queue, "QUEUE", Path(shared, "queue"))
        yield device_queue.QUEUE


def test_waiters_go_in_order_once_a_holder_is_killed(queue):
    script = f"""if True:
        import pathlib, time
        from coach_pipeline.training import device_queue
        device_queue.QUEUE = pathlib.Path({str(queue)!r})
        from coach_pipeline.training.device_queue import RunContext, acquire_device
        with acquire_device(RunContext(".", device="cpu"), "doomed", lambda event: None):
            print(flush=True)
            time.sleep(600)
    """
    order, notices, joined = [], [], threading.Semaphore(0)

    def work(number):
        def waiting(notice):
            notices.append(notice.message)
            joined.release()

        with device_queue.acquire_device(RunContext(".", device="cpu"), f"job {number}", waiting):
            order.append(number)

    command = [sys.executable, "-c", script]
    with ThreadPoolExecutor(4) as pool, subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            for number in range(4):
                pool.submit(work, number)
                assert joined.acquire(timeout=30)
            assert not order
        finally:
            holder.kill()
    assert order == [0, 1, 2, 3]
    assert notices[2] == "Waiting for the CPU, behind 3. Next: doomed."


@pytest.mark.parametrize(
    ("held", "wanted", "waits"),
    [
        ("0", "1", False),
        ("0,1", "1", True),
        ("all", "1", True),
        ("0", "GPU-aa", True),
        ("0", "GPU-bb", False),
        ("0", "MIG-cc", True),
        ("all", None, False),
        (None, None, False),
    ],
)
def test_other_homes_wait_only_for_the_same_gpu(tmp_path, monkeypatch, held, wanted, waits):
    cards = ["GPU 0: Fake (UUID: GPU-aa)", "GPU 1: Fake (UUID: GPU-bb)"]
    monkeypatch.setattr(devices, "find_gpus", lambda: cards)
    monkeypatch.setenv(devices.VISIBLE, "0,1,MIG-cc" if wanted == "MIG-cc" else "0,1")
    (impatient := threading.Event()).set()

    def has_to_wait():
        context = RunContext(".", gpus=wanted, cache_dir=tmp_path / "another home")
        try:
            with device_queue.acquire_device(context, "second", ignore, impatient):
                return False
        except TrainingError:
            return True

    with ThreadPoolExecutor() as pool:
        with device_queue.hold_device():
            with device_queue.acquire_device(RunContext(".", gpus=held), "first", ignore):
                pass
            assert pool.submit(has_to_wait).result() == waits
        assert not pool.submit(has_to_wait).result()


def test_a_run_started_inside_the_loop_over_another_does_not_wait_for_it():
    def work(emit, stop):
        with device_queue.acquire_device(RunContext(".", device="cpu"), "a run", emit, stop):
            emit(Notice(message="started"))

    inner = [next(iter(EventStream(work))).message for _ in EventStream(work)]
    assert inner == ["started"]


def take_a_turn():
    """Raises TrainingError rather than wait."""
    impatient = threading.Event()
    impatient.set()
    context = RunContext("/", device="cpu", cache_dir=Path("/"))
    with device_queue.acquire_device(context, "a run", ignore, impatient):
        pass


@contextmanager
def as_nobody():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.mark.parametrize(("found", "left"), [(None, 0o1777), (0o777, 0o1777), (0o2770, 0o2770)])
def test_the_folder_is_sticky_unless_it_is_a_groups_own(queue, found, left):
    if found:
        queue.mkdir()
        queue.chmod(found)
    take_a_turn()
    assert stat.S_IMODE(queue.stat().st_mode) == left


def test_a_link_in_the_folders_place_is_refused_and_not_followed(queue, tmp_path):
    (tmp_path / "old.ticket").touch()
    queue.symlink_to(tmp_path)
    with pytest.raises(SetupError, match=f"sudo rm {queue}"):
        take_a_turn()
    assert (tmp_path / "old.ticket").exists()


@needs_root
@pytest.mark.parametrize("mode", [0o777, 0o755, 0o700])
def test_another_users_folder_must_be_sticky_and_writable(queue, mode):
    queue.mkdir()
    queue.chmod(mode)
    with as_nobody(), pytest.raises(SetupError, match=f"sudo chmod 1777 {queue}"):
        take_a_turn()
    assert not list(queue.iterdir())


@needs_root
def test_a_stale_ticket_that_may_not_be_deleted_holds_nobody_up(queue):
    with device_queue.acquire_device(
        RunContext("/", device="cpu", cache_dir=Path("/")), "", ignore
    ):
        (ticket,) = queue.iterdir()
        content = ticket.read_text()
        with ThreadPoolExecutor() as pool, as_nobody(), pytest.raises(TrainingError):
            pool.submit(take_a_turn).result()
    ticket.write_text(content)
    with as_nobody():
        take_a_turn()
    assert list(queue.iterdir()) == [ticket]
    take_a_turn()
    assert not list(queue.iterdir())
