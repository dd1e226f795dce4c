"""Kills a real process before each thing that it does to the disk or the network."""

import multiprocessing
import os
import signal
import sys
from itertools import count

_STEPS = ("os.rename", "os.remove", "os.rmdir", "os.symlink", "socket.connect")


def is_killed_at(step, work):
    """Run `work` in a process that gets SIGKILL at that step. False if it finished first."""

    def run():
        steps = count()

        def kill(event, _):
            if event in _STEPS and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill)
        work()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0
