"""How fast each path could feed a GPU, on one core and on all, beside decoding alone."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.figures import Row, Workplace, timed
from benchmarks.runs import shared, trained
from benchmarks.stand_in_gpu import StandInGpu
from coach_pipeline.contract.labels import Split
from coach_pipeline.tasks.detection.task import DETECTION
from coach_runtime import files, load_model
from coach_runtime.models.detector import DetectorModel
from coach_runtime.models.devices import prefetched
from coach_runtime.sampling import spread
from coach_runtime.station.jobs import NO_JOB, Jobs
from coach_runtime.station.live_model import Place
from coach_runtime.station.log.database import Retention
from coach_runtime.station.log.writer import PartLog
from coach_runtime.station.parts import IncomingImage
from coach_runtime.station.station import Limits, Station

_TURNS = 5
_IMAGES = 100


def _rates(run: Path, split: Split, log: Path) -> dict[str, float]:
    """Return the images a second of each path, on the cores that this process has."""
    model = load_model(run, precision="fp32")
    assert isinstance(model, DetectorModel)
    model.inspect(next(one.path for one in split.samples if one.annotations))
    openers = [partial(model.reader.open, Path(one.path)) for one in split.samples]
    contents = [one.read() for one in split.samples]
    shutil.rmtree(log, ignore_errors=True)
    jobs = Jobs({NO_JOB: {"": Place("parts", run)}}, "auto", "fp32")
    station = Station("parts", jobs, PartLog(log, Retention(10**9, 0, 0)), Limits(64, 64, 10**6))

    def serve() -> None:
        for answer in [station.submit(IncomingImage(None, content)) for content in contents]:
            answer.result()

    def decode(and_then: Callable[..., object]) -> None:
        deque(prefetched(lambda opener: and_then(opener()), openers, 32), 0)

    paths: dict[str, Callable[[], object]] = {
        "Decoding alone": partial(decode, id),
        "Decoding and resizing": partial(decode, lambda one: [*model.description.inputs(one)]),
        "`validation_predictions`": partial(DETECTION.predict, model, split),
        "`coach predict`, for verdicts": lambda: deque(model.inspect_all(openers), 0),
        "The server, with its log and without HTTP": serve,
    }
    with station.running(lambda: None):
        turns = [{name: timed(path) for name, path in paths.items()} for _ in range(_TURNS)]
    return {name: len(openers) / median(turn[name] for turn in turns) for name in paths}


def measure(place: Workplace) -> Iterator[Row]:
    run = trained(place, shared(place, "ball-screw"), "auto").run
    split = DETECTION.read_splits(run / files.DATASET)["train"]
    split = split.model_copy(update={"samples": spread(split.samples, _IMAGES)})
    cores = os.sched_getaffinity(0)
    with StandInGpu().installed():
        try:
            os.sched_setaffinity(0, {min(cores)})
            on_one = _rates(run, split, place.folder / "overlap")
        finally:
            os.sched_setaffinity(0, cores)
        on_all = _rates(run, split, place.folder / "overlap")
    for name, rate in on_all.items():
        said = f"{rate:.0f} images/s on {len(cores)} cores, {on_one[name]:.0f} on one"
        yield Row(name, said, ratio=f"{rate / on_all['Decoding alone']:.0%}", target="80%")
