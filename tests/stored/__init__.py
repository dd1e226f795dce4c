"""Tiny homes that coach made from synthetic data, one for each version of its formats."""

import subprocess
from pathlib import Path

from coach_pipeline.home.layout import Home

SAMPLES = sorted(Path(__file__).parent.glob("manifest-*.tar.xz"))
# It also has a stopped run, a version to roll back, a fleet's settings and that release's manual.
RELEASE = Path(__file__).with_name("release-37e6f2b.tar.xz")
# An `anomaly` and a `classifier` version, a log, a mark, a drift alarm, label sets and a batch.
LINE = Path(__file__).with_name("line-a04d4c9.tar.xz")
# A `compact` version with masks, a log, a label set, a batch, a stopped run and a fleet's settings.
COMPACT = Path(__file__).with_name("compact-a04d4c9.tar.xz")
# A version of each recipe that finds unknown defects, with `model.json` 4.
UNKNOWN = Path(__file__).with_name("unknown-4.tar.xz")
# Single files, each named for its format and version.
FORMATS = Path(__file__).with_name("formats")
# Only a log, in version 2: a part by HTTP, a retry, a repeat, a faulty part and a watched file.
LOG_2 = Path(__file__).with_name("log-2.tar.xz")
# A station's log, in version 3: a good and a faulty part in two views, and an unknown job.
LOG_3 = Path(__file__).with_name("log-3.tar.xz")
# The same in version 4, with a candidate in shadow, a check with samples, and `golden.json`.
LOG_4 = Path(__file__).with_name("log-4.tar.xz")


def unpack(sample, home):
    home.mkdir()
    subprocess.run(["tar", "-xf", sample, "-C", home], check=True)
    return Home(home)
