import os
import signal
import sys
import threading
from contextlib import suppress

import pytest

from coach_pipeline import SetupError
from coach_pipeline.defs.supervisor import Service, Supervisor
from tests.support.helpers import wait_until


def python(script, log):
    return Service("The server", [sys.executable, "-uc", script], log=log)


def test_a_killed_service_starts_again_and_all_stop_at_the_end(tmp_path):
    log, said = tmp_path / "log", []

    def kill_then_stop():
        (first,) = wait_until(lambda: log.read_text().split())
        os.kill(int(first), signal.SIGKILL)
        wait_until(lambda: log.read_text().split()[1:])
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with Supervisor() as supervisor, suppress(KeyboardInterrupt):
        supervisor.start(python("import os, time; print(os.getpid()); time.sleep(99)", log))
        threading.Thread(target=kill_then_stop).start()
        supervisor.keep_running(said.append)
    signal.signal(signal.SIGINT, before)
    assert [message.endswith("Starting it again.") for message in said] == [True]
    with pytest.raises(ProcessLookupError):
        os.kill(int(log.read_text().split()[1]), 0)


def test_one_that_fails_at_once_is_reported_with_its_log(tmp_path):
    with Supervisor() as supervisor:
        supervisor.start(python("raise SystemExit('no such table')", tmp_path / "log"))
        with pytest.raises(SetupError, match=r"(?s)The server has stopped.*no such table"):
            supervisor.keep_running(print)
