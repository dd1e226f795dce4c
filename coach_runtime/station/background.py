"""Processes for work that no part waits for. The system gives them the cores last."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_NICENESS = 10  # A tenth of a core that a part wants too, so that a busy line's page still answers.
_BELOW_NORMAL, _IDLE = 0x4000, 0x40  # Windows's priority classes.


class Background:
    """Any thread may call it. A process that dies is replaced."""

    def __init__(self, processes: int, is_idle: bool = False) -> None:
        """If it `is_idle`, it gets only what the parts leave."""
        self._processes = processes
        self._is_idle = is_idle
        self._lock = threading.Lock()
        self._pool = self._new_pool()

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        with self._lock:
            try:
                return self._pool.submit(work, *arguments)
            except BrokenExecutor:
                self._pool = self._new_pool()
                return self._pool.submit(work, *arguments)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _new_pool(self) -> ProcessPoolExecutor:
        fresh = multiprocessing.get_context("spawn")  # A fork would copy other threads' locks.
        return ProcessPoolExecutor(self._processes, fresh, _prepare, (self._is_idle,))


def _prepare(is_idle: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server hears Ctrl-C too, and ends it.
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    if sys.platform == "win32":
        import ctypes

        this_process = ctypes.c_void_p(-1)
        ctypes.windll.kernel32.SetPriorityClass(this_process, _IDLE if is_idle else _BELOW_NORMAL)
    elif sys.platform == "linux" and is_idle:
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    else:
        os.nice(2 * _NICENESS if is_idle else _NICENESS)


def _end_with_the_server() -> None:
    if server := multiprocessing.parent_process():
        server.join()
        os._exit(0)
