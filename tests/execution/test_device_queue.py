"""The queue for a device. There is no GPU here, so its name alone is faked."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from coach_pipeline import RunContext, TrainingError
from coach_pipeline.contract.events import Notice, ignore
from coach_pipeline.execution import device_queue
from coach_pipeline.execution.event_stream import EventStream
from coach_pipeline.runtime import devices


def test_waiters_go_in_order_once_a_holder_is_killed(tmp_path):
    script = """if True:
        import time
        from coach_pipeline.execution.device_queue import RunContext, acquire_device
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
    monkeypatch.setattr(device_queue, "QUEUE", tmp_path / "queue")
    (impatient := threading.Event()).set()

    def has_to_wait():
        context = RunContext(".", gpus=wanted, cache_dir=tmp_path / "another home")
        try:
            with device_queue.acquire_device(context, "second", ignore, impatient):
                return False
        except TrainingError:
            return True

    with ThreadPoolExecutor() as pool:
        with device_queue.held_to_the_end():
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
