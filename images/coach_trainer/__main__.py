"""The entry point: `python -m coach_trainer --run DIR --cache DIR [--base DIR]`."""

import argparse
import errno
import gc
import os
import pkgutil
import re
import socket
import sys
import traceback
from functools import partial
from pathlib import Path

from coach_pipeline.contract.events import Failed
from coach_pipeline.contract.job import Job
from coach_runtime import files
from coach_runtime.errors import CoachError
from coach_runtime.models.devices import usable_cores
from coach_trainer.host import Lifeline, Stopped, report, take_stdout


def main() -> int:
    parser = argparse.ArgumentParser(prog="coach_trainer")
    parser.add_argument("--run", type=Path, required=True, help="the folder that holds job.json")
    parser.add_argument("--job", default=files.JOB, help="another file in that folder")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--base", type=Path, help="the base weights")
    parser.add_argument("--host-root", type=Path, default=Path("/"), help="where host paths are")
    arguments = parser.parse_args()

    job = Job.read(arguments.run / vars(arguments).pop("job"))
    if job.processes > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        become_torchrun(job.processes)
    if not re.search(r"[\s'\"]", str(arguments.cache)):  # Inductor gives g++ its paths unquoted.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(arguments.cache / "compiled"))
    if "train" not in job.steps:  # Two exports may run at once, and spinning threads stall both.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    emit = partial(report, take_stdout())
    lifeline = Lifeline()
    lifeline.watch()
    try:
        # Only now, so that torch can neither print to the event stream nor outlive the host.
        gc.disable()  # Importing makes a million objects that last, and no garbage to look for.
        from coach_trainer.job import run_job

        pkgutil.resolve_name(job.trainer)
        gc.freeze()
        gc.enable()
        run_job(job, emit, lifeline, **vars(arguments))
    except Exception as error:
        emit(explain(error))
        return 1
    return 0


def explain(error: Exception) -> Failed:
    if isinstance(error, CoachError):
        return Failed(message=str(error), error=type(error).__name__)
    if isinstance(error, Stopped):
        return Failed(
            message="Stopped on request. Start the same run again to go on.", error="Interrupted"
        )
    traceback.print_exception(error)
    text = str(error)
    if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
        return Failed(message="The trainer ran out of memory. Lower batch_size.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failed(
            message="The disk is full. Free some space and start the run again.",
            error="Interrupted",
        )
    return Failed(
        message=f"The trainer crashed with {type(error).__name__}: {text:.500}\n"
        "The log shows where. If your data and parameters are sound, please report it."
    )


def become_torchrun(processes: int) -> None:
    """Start this command once per process. Each inherits the lifeline and the event stream."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    threads = max(usable_cores() // processes, 1)
    defaults = {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment = {**{k: str(v) for k, v in defaults.items()}, **os.environ, "PYTHONSAFEPATH": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--module", "--"]
    os.execve(sys.executable, [*command, "coach_trainer", *sys.argv[1:]], environment)


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # Tearing torch down takes seconds, and every file is already closed.
