"""From image files to boxes, beside transformers. Both use a GPU where there is one."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from benchmarks.figures import Row, Workplace, results_on, scores, spread, timed
from benchmarks.presets import preset_run
from coach_pipeline import OwlVit

PARTS, PASSES = 3, 2
TARGETS = {"fp32": "1.5x"}


def measure(place: Workplace) -> Iterator[Row]:
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from benchmarks.baselines.transformers_owlvit import DEVICE, Model

    run, valid = preset_run(place, "balanced"), place.split("valid")
    plain, chosen = Model.of_run(run), OwlVit.load(run)
    ways: dict[str, Callable[[slice], list[dict[str, Any]]]] = {
        "plain": lambda part: plain.predict(valid.samples[part], valid),
        "fp32": partial(results_on, OwlVit.load(run, precision="fp32"), valid),
        chosen.precision: partial(results_on, chosen, valid),
    }
    results, rates = ({name: list[Any]() for name in ways} for _ in range(2))
    for way in ways.values():
        way(slice(8))
    for turn in range(PARTS * PASSES):
        part = slice(turn % PARTS, None, PARTS)
        for name, way in ways.items():
            began, found = time.perf_counter(), way(part)
            rates[name].append(len(valid.samples[part]) / (time.perf_counter() - began))
            results[name] += found if turn < PARTS else []
    shown = {n: f"{median(rates[n]):.1f} images/s, {scores(valid, results[n])}" for n in ways}
    for name in list(ways)[1:]:
        ratio = spread(rates[name], rates["plain"])
        yield Row(f"Inference, {name}", shown[name], shown["plain"], ratio, TARGETS.get(name, "4x"))

    if DEVICE.type == "cpu":
        pixels = torch.zeros(1, 3, plain.params.image_size, plain.params.image_size)
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            _, boxes = plain(pixels, plain.refiner.known)
            plain.refiner(plain.as_bytes(pixels), boxes)
        peak = _peak_flops()
        for name in list(ways)[1:]:
            rate = counter.get_total_flops() * median(rates[name])
            figures = f"{rate / 1e9:.0f} GFLOP/s", f"{peak / 1e9:.0f} GFLOP/s in fp32"
            yield Row(f"Share of the matrix-multiply peak, {name}", *figures, f"{rate / peak:.0%}")


def _peak_flops() -> float:
    import torch

    square = np.ones((2048, 2048), np.float32)
    squares: list[Any] = [square, torch.from_numpy(square)]
    least = min(timed(partial(one.__matmul__, one)) for one in squares for _ in range(15))
    return 2 * 2048**3 / least
