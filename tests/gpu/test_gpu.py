"""Run wherever there is a GPU."""

import ctypes.util

import pytest

from coach_pipeline import ImagePrompt, OwlVit, Sam3, load_model
from coach_runtime.models.devices import find_gpus
from tests.support.helpers import TINY_TRM, read_json, train
from tests.support.small_models import SAM3_MEMORISES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("runner", ["local", pytest.param("podman", marks=pytest.mark.podman)])
@pytest.mark.parametrize(
    ("recipe", "params"), [(OwlVit, {"image_size": 192}), (Sam3, SAM3_MEMORISES)]
)
def test_a_model_trains_and_runs_on_the_gpu_as_on_the_cpu(
    request, scratches, home, runner, recipe, params
):
    base = request.getfixturevalue(f"small_{recipe.name}")
    trained = train(
        scratches, home, model=recipe.name, runner=runner, device="cuda", checkpoint=base, **params
    )
    assert read_json(trained.folder / "training.json")["results"]["peak_gpu_memory_gb"] > 0
    on_gpu, on_cpu = (
        recipe.load(trained.folder, device=d, precision="fp32") for d in ("cuda", "cpu")
    )
    asked = ImagePrompt(min(scratches.glob("valid/*.jpg")), min_confidence=0, max_detections=5)
    assert on_gpu.provider == "CUDAExecutionProvider"
    assert on_gpu.infer(asked).scores == pytest.approx(on_cpu.infer(asked).scores, abs=1e-3)
    choice = read_json(trained.folder / "model.json")["precisions"]["CUDAExecutionProvider"]
    assert choice["scores"]["fp16"]["ap"] == pytest.approx(choice["scores"]["fp32"]["ap"], abs=0.05)
    assert recipe.load(trained.folder, device="cuda").precision == choice["chosen"]


def test_tensorrt_gives_what_cuda_gives_and_keeps_its_engine(detector_run, home):
    if not ctypes.util.find_library("nvinfer"):
        pytest.skip("TensorRT is not installed")
    images = detector_run.images
    models = [
        load_model(detector_run.folder, device=d, precision="fp32") for d in ("tensorrt", "cuda")
    ]
    first, second = ([f.scores[0] for f in m.infer_batch(images, min_confidence=0)] for m in models)
    assert models[0].provider == "TensorrtExecutionProvider"
    assert first == pytest.approx(second, abs=0.01)
    assert list(home.glob("cache/tensorrt/*/*.engine"))


@pytest.mark.parametrize("capture", [False, True])
def test_trm_trains_on_every_gpu_with_and_without_cuda_graphs(sudoku, home, capture):
    shared = {"gradient_accumulation": len(find_gpus())}
    trained = train(sudoku, home, device="cuda", capture=capture, **TINY_TRM | shared)
    record = read_json(trained.folder / "training.json")
    assert record["job"]["processes"] == len(find_gpus())
    assert record["results"]["captured"] == capture
    assert record["results"]["gpu_seconds"] > 0
