"""The sensor's tick over many datasets, beside one plain pass that stats every file.

Usage: python -m benchmarks.sensor [DATASETS] [FILES]. The files are synthetic and tiny.
"""

import os
import random
import statistics
import sys
import tempfile
import time

import dagster as dg
from dagster._core.definitions.partitions.context import partition_loading_context

from coach_pipeline.definitions import defs
from coach_pipeline.defs.instance import open_instance
from coach_pipeline.defs.partitions import PLAIN
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import HomeSettings
from coach_pipeline.triggers import attempts

dataset_folders = defs.resolve_sensor_def("dataset_folders")


def write_datasets(home: Home, count: int, files: int) -> None:
    for number in range(count):
        (folder := home.datasets / f"line-{number}" / "train").mkdir(parents=True)
        for index in range(files):
            (folder / f"{index}.jpg").write_bytes(b"%d %d" % (number, index))


def tick(home: Home, instance: dg.DagsterInstance) -> tuple[float, list[str]]:
    """Its seconds, and the datasets that it would run. Each is then marked as run."""
    began = time.perf_counter()
    with partition_loading_context(dynamic_partitions_store=instance):
        result = dataset_folders.evaluate_tick(dg.build_sensor_context(instance, definitions=defs))
    seconds = time.perf_counter() - began
    for addition in result.dynamic_partitions_requests or ():
        instance.add_dynamic_partitions(PLAIN.partitions_name, addition.partition_keys)
    names = [str(request.partition_key) for request in result.run_requests or ()]
    for name in names:
        attempts.begin(home, name, str(began))
    return seconds, names


def describe(seconds: list[float]) -> str:
    middle = statistics.median(seconds)
    return f"{len(seconds)} ticks, median {middle:.2f} s, longest {max(seconds):.2f} s"


def measure(home: Home, count: int, files: int) -> None:
    write_datasets(home, count, files)
    began = time.perf_counter()
    for folder, _, names in os.walk(home.datasets):
        for name in names:
            os.stat(f"{folder}/{name}")  # noqa: PTH116
    print(f"A plain pass over {count * files:,} files: {time.perf_counter() - began:.1f} s")

    with open_instance(home) as instance:
        first, requested = [], list[str]()
        while len(requested) < count:
            seconds, names = tick(home, instance)
            first.append(seconds)
            requested += names
        print(f"All new: {describe(first)}; {len(set(requested))} datasets, {len(requested)} runs")

        changed = {
            f"line-{number}" for number in random.Random(0).sample(range(count), count // 20)
        }
        for name in changed:
            (home.datasets / name / "train/0.jpg").write_bytes(b"changed")
        began, later = time.perf_counter(), []
        while changed:
            seconds, names = tick(home, instance)
            later.append(seconds)
            changed -= set(names)
            time.sleep((dataset_folders.minimum_interval_seconds or 0) * bool(changed))
        seen = f"all seen in {time.perf_counter() - began:.0f} s"
        settling = f"{HomeSettings().settle_seconds:g} of them to settle"
        print(f"{count // 20} changed: {describe(later)}; {seen}, {settling}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"COACH_HOME": scratch, "DAGSTER_HOME": ""}
        measure(Home(), *([*map(int, sys.argv[1:]), 1000, 1000][:2]))
