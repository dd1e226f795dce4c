"""`--model auto` on the detection sets, beside owlvit and YOLO11n."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import latency, yolo
from benchmarks.figures import Row, Workplace, read_json, scores, spread
from benchmarks.runs import SERVED_SET, Trained, shared, trained
from coach_pipeline import ImageDataset, load_model
from coach_pipeline.contract.labels import Split

TARGETS = {
    "neu-det": "0.413 / 0.782 in 9 min",
    "crack-seg": "AP50 0.75, masks 0.55",
    "bccd": "0.60 / 0.90",
    "ball-screw": "",
    "car-damage": "",
}
_TIMED_SET, _TIMED_IMAGES = "bccd", 12


def _on_test(run: Trained) -> str:
    metrics = run.result["metrics"]
    kinds = {"": "test_"} | ({"masks ": "test_mask_"} if "test_mask_ap" in metrics else {})
    pairs = (f"{n}{metrics[f'{k}ap']:.3f} / {metrics[f'{k}ap50']:.3f}" for n, k in kinds.items())
    return f"{', '.join(pairs)}; {run.cost}"


def _test(dataset: Path) -> Split:
    return ImageDataset.validate(dataset).labels.splits["test"]


def measure(place: Workplace) -> Iterator[Row]:
    for name, target in TARGETS.items():
        if place.is_short and name != SERVED_SET:
            continue
        run = trained(place, shared(place, name), "auto")
        yield Row(
            f"`{name}`, AP / AP50", f"{_on_test(run)}, {run.exported_mb():.0f} MB", target=target
        )


def measure_owlvit(place: Workplace) -> Iterator[Row]:
    for name in TARGETS:
        ours, theirs = (trained(place, shared(place, name), model) for model in ("auto", "owlvit"))
        yield Row(
            f"`{name}`, against owlvit", _on_test(ours), _on_test(theirs), target="not behind"
        )


def measure_yolo(place: Workplace) -> Iterator[Row]:
    """It gets coach's input size, and all of coach's time for training alone."""
    for name in TARGETS:
        ours = trained(place, dataset := shared(place, name), "auto")
        size = read_json(ours.run / "model.json")["preprocessing"]["size"]
        origin, found = yolo.train(
            dataset, place.folder / "yolo" / name, ours.result["seconds"], size
        )
        theirs = scores(_test(dataset), found)
        yield Row(f"`{name}`, against YOLO11n {origin}", _on_test(ours), theirs, target="ahead")


def measure_speed(place: Workplace) -> Iterator[Row]:
    dataset = shared(place, _TIMED_SET)
    images = [Path(sample.path) for sample in _test(dataset).samples[:_TIMED_IMAGES]]
    balanced, owlvit = (trained(place, dataset, model).run for model in ("auto", "owlvit"))
    fast = trained(place, dataset, "auto", "preset=fast")
    if not (graph := place.folder / "yolo" / "yolo11n.onnx").exists():
        yolo.run_script(graph.parent, "export")
    models = {
        "balanced": load_model(balanced),
        "fast": load_model(fast.run),
        "owlvit": load_model(owlvit, precision="int8"),
    }
    ways = {name: model.infer for name, model in models.items()} | {
        "YOLO11n": latency.bare_graph(graph)
    }
    times = latency.milliseconds(ways, images)
    for ours, theirs, target in (("balanced", "owlvit", "2.5x"), ("fast", "YOLO11n", "1x")):
        yield Row(
            f"One image of `{_TIMED_SET}`, `{ours}` in {models[ours].precision}, against {theirs}",
            f"{median(times[ours]):.0f} ms",
            f"{median(times[theirs]):.0f} ms",
            spread(times[theirs], times[ours]),
            target,
        )
    yield Row(f"`{_TIMED_SET}` with `fast`, AP / AP50", _on_test(fast))
    more, fewer = (f"{latency.peak_megabytes(balanced, images * n):.0f} MB" for n in (10, 1))
    yield Row(
        "Peak memory in inference, ten times the images against once", more, fewer, target="400 MB"
    )
