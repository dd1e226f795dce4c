"""It needs root, to mount a small disk for its home and fill it. It harms only that home."""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.deployment import Deployment, wait_until
from benchmarks.fault_drill import line, pipeline, station
from benchmarks.measure import coach
from coach_pipeline.home.layout import Home


def drill(scratch: Path, options: argparse.Namespace) -> set[str]:
    """Returns what went wrong."""
    os.environ["COACH_HOME"] = str(home := scratch / "home")
    (home / "datasets").mkdir()
    (home / "coach.yaml").write_text("model: auto\nrunner: podman\nsettle_seconds: 1\n")
    coach("image", "build", "trm")
    pipeline.write_dataset(home)
    line.install_model(home)
    station.install_models(home, options.models or scratch / "belt-models")
    chance, prelude = random.Random(options.seed), line.BROKEN_PROMOTION * options.break_promotion
    with Deployment(home, scratch / "log", "fleet" if options.fleet else "ui") as ui:
        wait_until(lambda: (home / "models" / pipeline.NAME / "current").exists(), 600)
        runs, parts = pipeline.Pipeline(ui, chance), line.Line(Home(), scratch, chance, prelude)
        belt = station.Station(Home(), scratch / "station", chance)
        in_runs = runs.faults(options.fleet)
        faults = parts.faults() | belt.faults() | in_runs
        names = [list(faults)[number % len(faults)] for number in range(options.faults)]
        chance.shuffle(names)
        with parts.running(), belt.running():
            for number, name in enumerate(names, start=1):
                runs.strike(faults[name]) if name in in_runs else faults[name]()
                parts.check()
                print(f"{time.strftime('%X')} {number}. {name}", flush=True)
                if runs.failures or parts.failures or belt.failures:
                    break
            else:
                runs.finish()
        parts.check()
        print(parts.summary(), belt.summary, sep="\n")
    return runs.failures | parts.failures | belt.failures


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fault_drill", description=__doc__)
    parser.add_argument("faults", type=int, nargs="?", default=100)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("--fleet", action="store_true", help="on `coach fleet`, not `coach ui`")
    parser.add_argument("--user", help="run coach, and so podman, as this user and not as root")
    parser.add_argument("--models", type=Path, help="a folder that keeps the station's two models")
    parser.add_argument("--break-promotion", action="store_true", help="the drill must then fail")
    parser.add_argument("--mounted", type=Path, help=argparse.SUPPRESS)
    if (options := parser.parse_args()).mounted:
        failures = drill(options.mounted, options)
        print(*sorted(failures), "The drill FAILED." if failures else "The drill passed.", sep="\n")
        return bool(failures)
    scratch = Path(tempfile.mkdtemp(prefix="coach-drill-"))
    (home := scratch / "home").mkdir()
    print(f"Dagster's log is {scratch / 'log'}", flush=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600m,mode=755", "tmpfs", home], check=True)
    command = [sys.executable, "-m", __package__, *sys.argv[1:], f"--mounted={scratch}"]
    scratch.chmod(0o755)
    for folder in (scratch, home) if options.user else ():
        shutil.chown(folder, options.user)
    try:
        return subprocess.call(
            ["runuser", "-u", options.user, "--", *command] if options.user else command
        )
    finally:
        subprocess.run(["umount", "--lazy", home], check=True)


if __name__ == "__main__":
    sys.exit(main())
