"""The queue for a device. There is no GPU here, so its name alone is faked."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from coach_pipeline import RunContext
from coach_pipeline.contract.events import drain
from coach_pipeline.execution import device_queue
from coach_pipeline.runtime import devices


def test_waiters_go_in_order_once_a_holder_is_killed(tmp_path):
    script = """if True:
        import contextlib, time
        from coach_pipeline.execution.device_queue import RunContext, acquire_device
        stack = contextlib.ExitStack()
        list(acquire_device(stack, RunContext(".", device="cpu"), "doomed"))
        print(flush=True)
        time.sleep(600)
    """
    order, notices, joined = [], [], threading.Semaphore(0)

    def work(number):
        def waiting(notice):
            notices.append(notice.message)
            joined.release()

        with ExitStack() as turn:
            drain(
                device_queue.acquire_device(turn, RunContext(".", device="cpu"), f"job {number}"),
                waiting,
            )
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
        ("0", "GPU-ab", True),
        ("all", None, False),
        (None, None, False),
    ],
)
def test_other_homes_wait_only_for_the_same_gpu(tmp_path, monkeypatch, held, wanted, waits):
    monkeypatch.setattr(devices, "find_gpus", lambda: ["GPU 0", "GPU 1"])
    monkeypatch.setattr(device_queue, "QUEUE", tmp_path / "queue")

    def has_to_wait():
        with ExitStack() as turn:
            context = RunContext(".", gpus=wanted, cache_dir=tmp_path / "another home")
            return bool(next(device_queue.acquire_device(turn, context, "second"), None))

    with ThreadPoolExecutor() as pool:
        with device_queue.held_to_the_end():
            with ExitStack() as turn:
                drain(device_queue.acquire_device(turn, RunContext(".", gpus=held), "first"))
            assert pool.submit(has_to_wait).result() == waits
        assert not pool.submit(has_to_wait).result()
