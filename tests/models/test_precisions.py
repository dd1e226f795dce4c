import json
import shutil
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from coach_pipeline import ImagePrompt, ModelError, SettingsError, SetupError, load_model
from coach_pipeline.stages import precisions
from coach_pipeline.stages.precisions import choose_precisions, is_within_tolerance
from coach_runtime.models import backend, devices
from coach_runtime.models.backend import OnnxBackend
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import file_sha256
from coach_runtime.verdicts.operating_point import OperatingPoint
from coach_trainer.export.onnx_graph import save_variant
from coach_trainer.export.precisions import REWRITES
from tests.support.helpers import activate, coach, edit_manifest

CPU = "CPUExecutionProvider"


def with_faster_graphs(run, folder):
    """Copy the run as it was before a precision was chosen, with both faster graphs."""
    shutil.copytree(run.folder, folder)
    manifest = Manifest.read(folder).with_fields(precisions={})
    for precision, rewrite in REWRITES.items():
        save_variant(folder, f"model.{precision}.onnx", rewrite)
    for calibrated in run.home.parent.glob("model.int8.onnx"):  # Only an export can make compact's.
        shutil.copy(calibrated, folder)
    manifest.hashes.update({path.name: file_sha256(path) for path in folder.glob("model.*.onnx")})
    manifest.write(folder)
    return folder


@pytest.fixture
def folder(compact_run, tmp_path):
    return with_faster_graphs(compact_run, tmp_path / "model")


@pytest.fixture
def images(compact_run):
    return compact_run.images


def best_scores(model, images):
    return [one.scores[0] for one in model.infer_batch(images, min_confidence=0)]


def test_the_export_scores_int8_and_uses_what_it_chose(detector_run):
    choice = Manifest.read(detector_run.folder).fields["precisions"][CPU]
    ap = {precision: scores["ap"] for precision, scores in choice["scores"].items()}
    assert ap.keys() == {"fp32", "int8"}
    assert choice["chosen"] == "fp32" or ap["int8"] >= ap["fp32"] - 0.01
    assert load_model(detector_run.folder, device="cpu").precision == choice["chosen"]
    assert detector_run.result["metrics"]["ap"] == ap[choice["chosen"]]


# Each kind of CPU trains other weights, and int8 has moved a single score of one model by 0.08.
@pytest.mark.parametrize(
    ("precision", "on_average", "at_most"), [("int8", 0.05, 0.15), ("fp16", 0.005, 0.005)]
)
def test_a_faster_graph_gives_nearly_the_same_whatever_else_is_asked(
    detector_run, tmp_path, precision, on_average, at_most
):
    folder = with_faster_graphs(detector_run, tmp_path / "model")
    images = detector_run.images
    exact, fast = (load_model(folder, device="cpu", precision=p) for p in ("auto", precision))
    assert (exact.precision, fast.precision) == ("fp32", precision)
    scores = best_scores(fast, images)
    differences = np.abs(np.subtract(scores, best_scores(exact, images)))
    assert 0 < differences.mean() < on_average
    assert differences.max() < at_most
    assert scores[:1] == pytest.approx(best_scores(fast, images[:1]), abs=1e-5)


def test_onnx_runtime_runs_most_of_compacts_convolutions_in_int8(folder, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(folder / "model.int8.onnx", options, [CPU])
    fused = onnx.load(tmp_path / "fused.onnx", load_external_data=False)
    kinds = Counter(node.op_type for node in fused.graph.node)
    assert kinds["QLinearConv"] > kinds["Conv"] + kinds["FusedConv"] > 0
    assert kinds["GlobalAveragePool"] > kinds["AveragePool"]


def test_int8_takes_every_layers_products_and_nothing_else(owlvit_run, tmp_path):
    folder = with_faster_graphs(owlvit_run, tmp_path / "model")
    nodes = onnx.load(folder / "model.int8.onnx").graph.node
    assert sum("Quantize" in node.op_type for node in nodes) == 3 * 6
    assert {node.domain for node in onnx.load(folder / "model.onnx").graph.node} == {""}


@pytest.mark.parametrize("factor", [-3, np.nan])
def test_a_graph_that_loses_accuracy_is_recorded_and_removed(folder, factor):
    graph = onnx.load(path := folder / "model.int8.onnx")
    scales = {node.input[1] for node in graph.graph.node if node.op_type == "DequantizeLinear"}
    for tensor in graph.graph.initializer:
        if tensor.name in scales:
            tensor.raw_data = (onnx.numpy_helper.to_array(tensor) * np.float32(factor)).tobytes()
    onnx.save(graph, path)
    manifest = Manifest.read(folder)
    manifest.hashes[path.name] = file_sha256(path)
    manifest = choose_precisions(activate(folder), ModelFolder(folder, manifest))
    assert list(manifest.fields["precisions"]) == [CPU]  # fp16 is never chosen unscored.
    assert manifest.fields["precisions"][CPU]["chosen"] == "fp32"
    kept = ["model.onnx", "model.onnx_data", "profile.npz"]
    assert sorted(manifest.hashes) == kept
    assert not list(folder.glob("model.*.onnx"))


@pytest.mark.parametrize(("seconds", "chosen"), [(0.5, "int8"), (1.0, "fp32")])
def test_a_graph_must_be_faster_to_be_chosen(folder, monkeypatch, seconds, chosen):
    times = {"fp32": 1.0, "int8": seconds}
    monkeypatch.setattr(precisions, "seconds_for_a_part", lambda model, _: times[model.precision])
    monkeypatch.setattr(precisions, "is_within_tolerance", lambda *_: True)
    manifest = choose_precisions(activate(folder), ModelFolder.open(folder))
    assert manifest.fields["precisions"][CPU]["chosen"] == chosen


def test_a_graph_that_changes_one_verdict_at_the_final_thresholds_is_given_up(folder, images):
    active = activate(folder)
    active.adopt(Manifest.read(folder).with_fields(precisions={CPU: {"chosen": "int8"}}))
    models = [load_model(folder, device="cpu", precision=one) for one in ("fp32", "int8")]
    between = float(np.mean([best_scores(model, images[:1]) for model in models]))
    for threshold, expected in ((1e-6, []), (between, ["int8"])):
        point = OperatingPoint(dict.fromkeys(models[0].classes, threshold))
        assert list(precisions.disagreeing_graphs(active, point)) == expected


@pytest.mark.parametrize(
    ("ours", "exact", "expected"),
    [
        ({"ap": 0.491}, {"ap": 0.5}, True),
        ({"ap": 0.489}, {"ap": 0.5}, False),
        ({"ap": 0.5, "mask_ap": 0.3}, {"ap": 0.5, "mask_ap": 0.4}, False),
        ({"ap": 0.0}, {"ap": 0.005}, False),
        ({"ap": None}, {"ap": None}, False),
    ],
)
def test_the_rule_for_choosing(ours, exact, expected):
    assert is_within_tolerance(ours, exact) == expected


def test_a_chosen_graph_may_be_left_behind_but_not_damaged(folder, caplog):
    choice = {CPU: {"chosen": "int8", "scores": {}}}
    edit_manifest(folder, precisions=choice)
    assert load_model(folder, device="cpu").precision == "int8"
    (folder / "model.int8.onnx").write_bytes(b"torn")
    with pytest.raises(ModelError, match=r"model\.int8\.onnx is truncated"):
        load_model(folder)
    (folder / "model.int8.onnx").unlink()
    assert load_model(folder, device="cpu").precision == "fp32"
    assert "model.int8.onnx is missing" in caplog.text
    with pytest.raises(SettingsError, match="Choose from: auto, fp16, fp32"):
        load_model(folder, precision="int8")


def test_predict_takes_a_precision(folder, images):
    options = ["--min-confidence=0", "--device=cpu", "--precision=int8"]
    found = json.loads(coach("predict", folder, images[0], *options).stdout)["annotations"]
    expected = best_scores(load_model(folder, device="cpu", precision="int8"), images[:1])
    assert [found[0]["score"]] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("provider", "count", "shapes"),
    [(backend.CUDA, 7, [4, 4]), (backend.CUDA, 1, [1]), (backend.TENSORRT, 1, [4])],
)
def test_a_gpu_sees_one_batch_shape(folder, images, monkeypatch, provider, count, shapes):
    model, seen, run = load_model(folder, device="cpu"), [], OnnxBackend.run
    expected = best_scores(model, images[:count])

    def run_on_the_cpu(self, inputs, on_device=()):
        seen.append(len(inputs["images"]))
        return run(self, inputs)

    monkeypatch.setattr(OnnxBackend, "provider", provider)
    monkeypatch.setattr(OnnxBackend, "run", run_on_the_cpu)
    assert best_scores(model, images[:count]) == pytest.approx(expected, abs=1e-5)
    assert seen == shapes


def test_a_tensorrt_engine_is_kept_for_one_model_and_one_kind_of_gpu(monkeypatch):
    def place(model, gpu):
        monkeypatch.setattr(backend, "find_gpus", lambda: [gpu])
        return backend.tensorrt_options({"model.onnx": model})["trt_engine_cache_path"]

    first = place("a", "GPU 0: L4 (UUID: 1)")
    assert place("a", "GPU 0: L4 (UUID: 2)") == first
    assert first not in (place("b", "GPU 0: L4 (UUID: 1)"), place("a", "GPU 0: T4 (UUID: 1)"))


@pytest.mark.skipif(bool(devices.find_gpus()), reason="this machine has a GPU")
def test_tensorrt_never_falls_back(folder, images, monkeypatch):
    monkeypatch.setattr(devices, "find_gpus", lambda: ["GPU 0"])
    with pytest.raises(SetupError, match="Install TensorRT 10"):
        load_model(folder, device="tensorrt").infer(ImagePrompt(images[0]))
