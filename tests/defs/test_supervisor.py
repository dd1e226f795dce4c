import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from coach_pipeline import SetupError
from coach_pipeline.defs.processes import Service, Supervisor
from tests.support.helpers import wait_until

SERVER = "import os, time; print(os.getpid()); time.sleep(99)"
# A server with a child that, as a run does, takes a moment to save its work when it is stopped.
SERVER_WITH_A_RUN = """
import os, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
if os.fork():
    time.sleep(99)
try:
    print("run", os.getpid(), os.getppid())
    time.sleep(99)
except KeyboardInterrupt:
    time.sleep(0.3)
    os.write(1, b"saved %d\\n" % os.getpid())  # In one piece, as two runs save at once.
"""
SUPERVISOR = """
import sys
from pathlib import Path
from coach_pipeline.defs.processes import Service, Supervisor
with Supervisor() as supervisor:
    supervisor.add(Service("The server", sys.argv[2:], log=Path(sys.argv[1])))
    supervisor.keep_running()
"""


def python(script):
    return [sys.executable, "-uc", script]


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != "zombie"
    return False


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").touch()
    return tmp_path / "log"


def test_a_killed_service_starts_again_and_all_stop_at_the_end(log, capsys):
    with Supervisor() as supervisor:
        service = Service("The server", python(SERVER), log=log)
        supervisor.add(service)
        (first,) = wait_until(lambda: log.read_text().split())
        os.kill(int(first), signal.SIGKILL)
        (second,) = wait_until(lambda: service.restart_if_dead() or log.read_text().split()[1:])
    assert capsys.readouterr().err.count("Starting it again.") == 1
    assert not psutil.pid_exists(int(second))


@pytest.mark.parametrize("is_at_work", [True, False])
def test_a_child_outlives_a_restart_only_while_at_work_and_is_stopped_in_order(log, is_at_work):
    def logged(word):
        lines = (line.split() for line in log.read_text().splitlines())
        return [line[1:] for line in lines if line[:1] == [word]]

    with Supervisor() as supervisor:
        command = python(SERVER_WITH_A_RUN)
        service = Service("The server", command, {}, signal.SIGINT, log, lambda: is_at_work)
        supervisor.add(service)
        ((run, server),) = wait_until(lambda: logged("run"))
        os.kill(int(server), signal.SIGKILL)
        wait_until(lambda: service.restart_if_dead() or logged("run")[1:])
        assert is_alive(run) == is_at_work
    assert ([run] in logged("saved"), is_alive(run)) == (is_at_work, False)


def test_a_supervisor_restarts_its_service_and_takes_it_along_when_it_is_killed(log):
    with subprocess.Popen([*python(SUPERVISOR), log, *python(SERVER)]) as supervisor:
        try:
            (first,) = wait_until(lambda: log.read_text().split())
            os.kill(int(first), signal.SIGKILL)
            (second,) = wait_until(lambda: log.read_text().split()[1:])
        finally:
            supervisor.kill()
    wait_until(lambda: not is_alive(second), 10)


def test_one_that_fails_at_once_is_reported_with_its_log(log):
    with Supervisor() as supervisor:
        supervisor.add(Service("The server", python("raise SystemExit('no such table')"), log=log))
        with pytest.raises(SetupError, match=r"(?s)The server has stopped.*no such table"):
            supervisor.keep_running()
