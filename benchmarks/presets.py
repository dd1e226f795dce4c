"""OWL-ViT's accuracy for the time: each preset from a cold cache."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.figures import Row, Workplace, read_json, results_on, scores, timed
from benchmarks.measure import coach, measured
from coach_pipeline import ImageDataset, OwlVit, OwlVitParams, RunContext, Trainer


def train(dataset: Path, run: Path, cache: Path, params: OwlVitParams) -> float:
    """Seconds from the folder to a checked ONNX model with thresholds."""
    context = RunContext(run, cache_dir=cache)
    return timed(
        lambda: list(Trainer().train(OwlVit, ImageDataset.validate(dataset), context, params))
    )


def preset_run(place: Workplace, preset: str) -> Path:
    run = place.folder / "runs" / preset
    if not (seconds := run / "seconds").exists():
        params = OwlVitParams.model_validate({"preset": preset})
        seconds.write_text(str(train(place.dataset, run, place.folder / "caches" / preset, params)))
    return run


def measure(place: Workplace) -> Iterator[Row]:
    for preset in ("fast", "balanced"):
        run = preset_run(place, preset)
        yield _row(place, f"`{preset}`, by the library", run, float((run / "seconds").read_text()))

    watch = TrainerWatch()
    with measured() as cost:
        watch.start()
        settings = ("--model=owlvit", "--set=runner=podman", "--set=preset=best")
        run = Path(coach("train", place.dataset, *settings)["run_dir"])
    yield _row(
        place, f"`best`, to the promoted model, peak {cost.peak_gb:.1f} GB", run, cost.seconds
    )
    (place.folder / "runs" / "best").symlink_to(run)
    (run / "seconds").write_text(str(cost.seconds))
    whole = (run / "training.json").stat().st_mtime - watch.launched + watch.host_seconds
    overhead = f"+{whole / watch.trainer_seconds - 1:.1%}"
    yield Row(
        "Dagster and podman", f"{whole:.0f} s", f"{watch.trainer_seconds:.0f} s", overhead, "5%"
    )


def _row(place: Workplace, work: str, run: Path, seconds: float) -> Row:
    model, test = OwlVit.load(run), place.split("test")
    on_valid = scores(place.split("valid"), read_json(run / "predictions.json"))
    on_test = scores(test, results_on(model, test))
    return Row(work, f"{seconds:.0f} s, {model.precision}; valid {on_valid}; test {on_test}")


class TrainerWatch(threading.Thread):
    """Times the first trainer process, and the CPU that coach and podman use while it lives.

    Two whole runs would differ by more than the overhead. Within one, all time before and after
    the trainer counts, and all CPU beside it counts as if the trainer had stood still meanwhile.
    """

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.launched, self.trainer_seconds, self.host_seconds = time.time(), 0.0, 0.0

    def run(self) -> None:
        while not (trainers := _processes("coach_trainer", program="python")):
            time.sleep(0.1)
        began = time.monotonic()
        others = psutil.Process().children(recursive=True) + _processes("", program="conmon")
        first, last = _cpu(others), dict[int, float]()
        while trainers[0].is_running():
            last |= _cpu(others)
            time.sleep(0.2)
        self.trainer_seconds = time.monotonic() - began
        self.host_seconds = sum(last[pid] - first[pid] for pid in last)


def _processes(argument: str, program: str) -> list[psutil.Process]:
    lines = {p: p.info["cmdline"] or [""] for p in psutil.process_iter(["cmdline"])}
    return [p for p, line in lines.items() if line[0].endswith(program) and argument in ("", *line)]


def _cpu(processes: list[psutil.Process]) -> dict[int, float]:
    seconds = {}
    for process in processes:
        with suppress(psutil.Error):
            seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds
