"""One image, from its file to the result, with the sides taking turns."""

import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.figures import timed
from coach_runtime.models.backend import CPU, open_graph

TURNS = 5
Way = Callable[[Path], object]
_PEAK = """if True:
    import pathlib, re, sys
    from coach_pipeline import load_model
    model = load_model(sys.argv[1])
    for path in sys.argv[2:]:
        model.infer(path)
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def milliseconds(ways: Mapping[str, Way], images: Sequence[Path]) -> dict[str, list[float]]:
    """Each way's median in each turn."""
    for way in ways.values():
        way(images[0])
    turns = [
        {n: 1000 * median(timed(partial(way, one)) for one in images) for n, way in ways.items()}
        for _ in range(TURNS)
    ]
    return {name: [turn[name] for turn in turns] for name in ways}


def bare_graph(path: Path) -> Way:
    """A baseline's ONNX graph with the least around it: decode, stretch and run."""
    session = open_graph(path, [CPU])
    (only,) = session.get_inputs()

    def run(image: Path) -> object:
        resized = (
            Image.open(image).convert("RGB").resize(only.shape[:1:-1], Image.Resampling.BILINEAR)
        )
        return session.run(
            None, {only.name: np.asarray(resized, np.float32).transpose(2, 0, 1)[None] / 255}
        )

    return run


def peak_megabytes(model: Path, images: Sequence[Path]) -> float:
    """Of a process that loads the model and runs it on each."""
    return int(subprocess.check_output([sys.executable, "-c", _PEAK, model, *images])) / 1000
