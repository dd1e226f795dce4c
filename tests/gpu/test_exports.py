"""One export of each recipe, as the doctor rehearses it, on the real CUDA provider over stubs."""

import json
import re
import shutil
import sys
from functools import cache
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from coach_pipeline import load_model
from coach_pipeline.contract.events import ignore
from coach_pipeline.doctor.rehearsal import Rehearsal
from coach_pipeline.training.context import Placement
from coach_pipeline.training.run_folder import Run
from coach_runtime import files
from coach_runtime.models.backend import OnnxBackend
from coach_trainer.export.onnx_graph import save_variant
from coach_trainer.export.precisions import to_fp16
from tests.gpu import cuda_stubs
from tests.support.helpers import ROOT, run

IN_PODMAN = ["compact", "anomaly", "classifier", "owlvit", "sam3"]
IN_FP16 = ["compact", "anomaly", "owlvit", "sam3"]
_BARE = """
import socket, sys
sys.modules.update(dict.fromkeys(["dagster", "optuna", "pandas"]))
socket.getaddrinfo = socket.socket.connect = None
"""
_REHEARSE = """
import pathlib, sys
from coach_pipeline.contract.events import ignore
from coach_pipeline.doctor.rehearsal import Rehearsal
from coach_pipeline.training.context import Placement
name, placement = sys.argv[1], Placement(runner="podman", device="cpu", processes=1)
for one in Rehearsal(name, pathlib.Path(sys.argv[2], name), placement, ignore).findings():
    print(one.status, one.name, one.message)
"""


def case(name, *values):
    return pytest.param(name, *values, marks=[pytest.mark.podman] if name in IN_PODMAN else [])


GRAPHS = [case(name, files.ONNX) for name in (*IN_PODMAN, "trm")]
GRAPHS += [case(name, files.GRAPHS["fp16"]) for name in IN_FP16]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Return a recipe's run, made without Dagster, a network or downloaded weights."""
    folder = tmp_path_factory.mktemp("bare")
    (folder / "sitecustomize.py").write_text(_BARE)
    bare = {"PYTHONPATH": f"{folder}:{ROOT}", "HF_HOME": folder, "COACH_HOME": folder}

    @cache
    def rehearse(name):
        if name in IN_PODMAN:
            return run(sys.executable, "-c", _REHEARSE, name, folder / "coach-podman", **bare)
        plain_command = "-m", "benchmarks.gpu", name, "--device=cpu", "--quick", f"--out={folder}"
        return run(sys.executable, *plain_command, **bare)

    @cache
    def export(name):
        done = rehearse(name)
        stages = re.findall(rf"^ok +{name} (\w+) ", done.stdout, re.MULTILINE)
        assert stages == ["train", "export", "infer"], done.stdout + done.stderr
        assert done.returncode == 0
        (run_dir,) = folder.glob(f"coach-*/{name}/run")
        if name in IN_FP16:
            save_variant(run_dir, files.GRAPHS["fp16"], to_fp16)
        return run_dir

    return export


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not cuda_stubs.PROVIDER.exists() or find_spec("nvidia"):
        pytest.skip("this needs onnxruntime-gpu without CUDA's real libraries")
    return cuda_stubs.build(tmp_path_factory.mktemp("stubs"))


@pytest.fixture
def stubs(built, tmp_path):
    return shutil.copytree(built, tmp_path / "stubs")


@pytest.fixture
def on_stubs(stubs, two_cards):
    def python(script, *arguments, **environment):
        places = {"LD_LIBRARY_PATH": stubs, "STUB_LOG": stubs / "log"}
        done = run(sys.executable, "-c", script, *arguments, **places, **environment)
        assert done.returncode == 0, done.stderr
        return done

    return python


@pytest.mark.parametrize("name", [case(name) for name in (*IN_PODMAN, "trm")])
def test_each_recipe_goes_through_every_stage_on_a_bare_machine(exported, name):
    assert load_model(exported(name), "cpu").manifest["recipe"] == name


@pytest.mark.parametrize(("name", "graph"), GRAPHS)
def test_the_cuda_provider_has_a_kernel_for_every_node(exported, on_stubs, name, graph):
    script = """if True:
        import sys, onnxruntime
        onnxruntime.set_default_logger_severity(1)
        print(onnxruntime.InferenceSession(sys.argv[1], None, sys.argv[2:]).get_providers()[0])
    """
    done = on_stubs(script, exported(name) / graph, "CUDAExecutionProvider")
    lacking = re.findall(r"CUDA kernel not found .* type: (\w+) node name: (\w+)", done.stderr)
    assert done.stdout.strip() == "CUDAExecutionProvider"
    # That one finds the last token among int64 ids, once for each set of prompts.
    assert lacking == ([("ArgMax", "text")] if name == "owlvit" else [])


@pytest.mark.parametrize(("name", "graph"), GRAPHS)
def test_uint8_is_cast_before_anything_else_as_tensorrt_needs(exported, name, graph):
    model = onnx.load(exported(name) / graph, load_external_data=False)
    inferred = onnx.shape_inference.infer_shapes(model).graph
    values = [*inferred.input, *inferred.value_info]
    uint8 = {v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.UINT8}
    assert uint8 <= {value.name for value in inferred.input}
    assert bool(uint8) == (name != "trm")
    assert {n.op_type for n in inferred.node if uint8 & set(n.input)} <= {"Cast", "Shape"}


@pytest.mark.parametrize(
    ("name", "visible", "ordinal"),
    [case(name, "0,1", 1) for name in ("compact", "owlvit", "sam3", "trm")]
    + [case("owlvit", "1", 0)],
)
def test_a_run_on_gpu_1_is_scored_there(exported, on_stubs, stubs, name, visible, ordinal):
    script = """if True:
        import pathlib, sys
        from coach_pipeline import RunContext
        from coach_pipeline.training.run_folder import Run
        from coach_pipeline.stages.active_run import ActiveRun
        from coach_pipeline.recipes.catalogue import find_recipe
        from coach_pipeline.tasks.base import predict_timed
        from coach_runtime.models.folder import ModelFolder
        folder, recipe = pathlib.Path(sys.argv[1]), find_recipe(sys.argv[2])
        context = RunContext(folder, gpus="1")
        active = ActiveRun(Run(folder), recipe, context, None, None, "", print)
        model = active.load(recipe, ModelFolder.open(folder))
        _, speed = predict_timed(active.task.predict, model, active.splits["valid"], "examples")
        print(speed["provider"])
    """
    done = on_stubs(script, exported(name), name, CUDA_VISIBLE_DEVICES=visible)
    assert done.stdout.strip() == "CUDAExecutionProvider"
    assert set((stubs / "log").read_text().splitlines()) == {f"cudaMalloc {ordinal} PCI_BUS_ID"}


@pytest.mark.parametrize(
    ("fault", "cause", "fix"),
    [
        ("libcuda.so.1", "does not load", "a driver for CUDA 13"),
        ("libcudart.so.13", "does not load", "`cuda` extra"),
        ("libcublas.so.13", "does not load", "`cuda` extra"),
        ("libcudnn.so.9", "cuDNN", "`cuda` extra"),
        ("STUB_NO_KERNEL_IMAGE", "no kernel image", "has no code for this card"),
    ],
)
def test_a_half_installed_cuda_is_refused_at_once_and_auto_falls_back(
    exported, on_stubs, stubs, fault, cause, fix
):
    script = """if True:
        import json, sys
        from coach_pipeline import SetupError, load_model
        try:
            load_model(sys.argv[1], "cuda").provider
        except SetupError as error:
            print(json.dumps([str(error), load_model(sys.argv[1]).provider]))
    """
    (stubs / fault).write_text("")  # Were it deleted, the loader might find another copy.
    done = on_stubs(script, exported("trm"), **({fault: 1} if fault.isupper() else {}))
    refusal, provider = json.loads(done.stdout)
    assert (cause in refusal, fix in refusal) == (True, True), refusal
    assert (provider, "Running on the CPU" in done.stderr) == ("CPUExecutionProvider", True)


def test_tensorrt_without_its_libraries_is_refused_although_cuda_works(exported, on_stubs):
    script = """if True:
        import sys
        from coach_pipeline import SetupError, load_model
        try:
            load_model(sys.argv[1], "tensorrt").provider
        except SetupError as error:
            print(error)
    """
    assert "Install TensorRT 10" in on_stubs(script, exported("trm")).stdout


@pytest.mark.podman
def test_sam3_is_asked_five_prompts_at_a_time_and_answers_as_for_each_alone(exported, monkeypatch):
    model, prompts = load_model(exported("sam3"), "cpu", precision="fp32"), list("abcdefghijklm")
    image = np.random.default_rng(0).integers(255, size=(64, 64, 3), dtype=np.uint8)
    alone = {p: model.infer_batch([image], p, min_confidence=0)[0].scores for p in prompts}
    best = sorted(((score, p) for p in prompts for score in alone[p]), reverse=True)[:20]

    asked, real = [], OnnxBackend.run
    monkeypatch.setattr(
        OnnxBackend, "run", lambda *a, **k: asked.append(len(a[1]["input_ids"])) or real(*a, **k)
    )
    (found,) = model.infer_batch([image], prompts, min_confidence=0, max_detections=20)
    assert asked == [5, 5, 3]
    assert found.scores == pytest.approx([score for score, _ in best], abs=1e-5)
    assert sorted(found.labels) == sorted(prompt for _, prompt in best)


def test_doctor_fails_inference_where_only_the_trainer_reaches_the_card(
    exported, two_cards, tmp_path, monkeypatch
):
    def train(_):
        job = Run(shutil.copytree(exported("trm"), tmp_path / "run")).job()
        job.model_copy(update={"device": "cuda"}).write(tmp_path / "run" / files.JOB)
        return ""

    if find_spec("nvidia"):
        pytest.skip("CUDA's real libraries are installed")
    monkeypatch.setattr(Rehearsal, "train", train)
    *_, export, infer = Rehearsal("trm", tmp_path, Placement(runner="local"), ignore).findings()
    assert (export.status, infer.name, infer.status) == ("ok", "trm infer", "error")
    assert "Install coach's `cuda` extra" in infer.message
