"""How soon coach answers."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.figures import Row, Workplace, spread, timed
from benchmarks.measure import COACH


def measure(place: Workplace) -> Iterator[Row]:
    commands = {
        "import numpy": [sys.executable, "-c", "import numpy"],
        "import coach_pipeline": [sys.executable, "-c", "import coach_pipeline"],
        "coach --help": [str(COACH), "--help"],
    }
    seconds = {name: list[float]() for name in commands}
    for _ in range(place.scaled(15, least=2)):
        for name, command in commands.items():
            seconds[name].append(timed(partial(subprocess.check_output, command)))
    numpy = seconds.pop("import numpy")
    for name, ours in seconds.items():
        first, second = (f"{1000 * median(times):.0f} ms" for times in (ours, numpy))
        yield Row(f"`{name}`, against `import numpy`", first, second, spread(ours, numpy), "3x")
