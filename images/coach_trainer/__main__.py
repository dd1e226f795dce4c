"""The entry point: `python -m coach_trainer --run DIR --cache DIR [--base DIR]`."""

import argparse
import errno
import os
import sys
import traceback
from pathlib import Path

from coach_pipeline.contract.errors import CoachError
from coach_pipeline.contract.events import Failed
from coach_trainer.lifeline import Lifeline, Stopped
from coach_trainer.reporter import Reporter


def explain(error: Exception) -> Failed:
    if isinstance(error, CoachError):
        return Failed(message=str(error), error=type(error).__name__)
    if isinstance(error, Stopped):
        return Failed(message="Stopped on request. Start the same run again to go on.")
    traceback.print_exception(error)
    text = str(error)
    if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
        return Failed(message="The trainer ran out of memory. Lower batch_size.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failed(message="The disk is full. Free some space and start the run again.")
    return Failed(
        message=f"The trainer crashed with {type(error).__name__}: {text:.500}\n"
        "The log shows where. If your data and parameters are sound, please report it."
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="coach_trainer")
    parser.add_argument("--run", type=Path, required=True, help="the folder that holds job.json")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--base", type=Path, help="the base weights")
    parser.add_argument("--host-root", type=Path, default=Path("/"), help="where host paths are")
    arguments = parser.parse_args()

    reporter = Reporter.take_stdout()
    lifeline = Lifeline()
    lifeline.watch()
    try:
        # Only now, so that torch can neither print to the event stream nor outlive the host.
        from coach_trainer.steps import run_job

        run_job(reporter, lifeline, **vars(arguments))
    except Exception as error:
        reporter.emit(explain(error))
        return 1
    return 0


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # Tearing torch down takes seconds, and every file is already closed.
