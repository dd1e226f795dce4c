"""Each recipe's own code, on tensors that only claim to be on a GPU."""

import math
import socket
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import PreTrainedModel

from coach_pipeline import (
    CompactParams,
    GoodParts,
    LoraPreset,
    OwlVitParams,
    Sam3Params,
    SetupError,
    TrmParams,
)
from coach_pipeline.contract.recipes.patches import PatchParams
from coach_pipeline.datasets.synthetic import write_sorted_parts
from coach_runtime import files
from coach_runtime.models import detector_graph
from coach_trainer import small_models
from coach_trainer.job import confirm_device
from coach_trainer.precision import autocast, low_precision
from coach_trainer.recipes import owlvit
from coach_trainer.recipes.sam3 import model as sam3
from coach_trainer.recipes.trm.recipe import TrmTrainer
from tests.gpu.fake_cuda import DEVICE, FakeCuda, fake_cuda
from tests.support.helpers import TINY_TRM, edit_labels, read_json
from tests.support.sessions import make_session

RECIPES = {
    "compact": (small_models.compact, CompactParams(image_size=64)),
    "owlvit": (owlvit.recipe, OwlVitParams(image_size=192, lora_layers=1, views=1)),
    "sam3": (sam3.recipe, Sam3Params(views=1, negative_prompts=1)),
    "sam3 full": (sam3.recipe, Sam3Params(lora_preset=LoraPreset.FULL, negative_prompts=0)),
    "trm": (TrmTrainer, TrmParams(**TINY_TRM, mixed_precision=True)),
    "trm attention": (TrmTrainer, TrmParams(**TINY_TRM, mixed_precision=True, mixer="attention")),
}


@pytest.fixture
def session_for(request, tmp_path, dataset, sudoku):
    def make(name):
        kind = name.split()[0]
        base = request.getfixturevalue(f"small_{kind}") if kind in ("owlvit", "sam3") else None
        data = sudoku if kind == "trm" else dataset
        run, params = tmp_path / "run", RECIPES[name][1]
        session = make_session(run, params, base=base, dataset=data, device="cuda")
        session.cache.mkdir(exist_ok=True)
        return replace(session, device=DEVICE)

    return make


@pytest.fixture
def lookups(monkeypatch):
    """The hosts that were asked for. None is reached."""
    asked = []

    def refuse(host, *_, **__):
        asked.append(host)
        raise ConnectionRefusedError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: refuse(address))
    return asked


def test_the_stand_in_finds_a_tensor_that_was_left_on_the_cpu():
    with fake_cuda():
        ones = torch.ones(2, device="cuda:0")
        assert (ones * torch.tensor(2))[torch.tensor([0])].tolist() == [2]
        with pytest.raises(RuntimeError, match="both cuda and cpu"):
            ones.add(torch.ones(2))


@pytest.mark.parametrize(
    ("name", "capability", "dtype"),
    [(name, (8, 6), torch.bfloat16) for name in ("compact", "owlvit", "sam3", "trm")]
    + [
        (name, (7, 5), torch.float16)
        for name in ("compact", "owlvit", "sam3 full", "trm attention")
    ],
    ids=str,
)
def test_a_recipe_computes_its_losses_and_validates_on_cuda_offline(
    session_for, lookups, name, capability, dtype
):
    session = session_for(name)
    with fake_cuda(capability):
        trainer = RECIPES[name][0](session)
        trainer.prepare()
        trainer.model.train()
        assert low_precision(trainer.params, trainer.model) == dtype
        with autocast(session.device, dtype):
            losses = torch.stack(list(trainer.losses([0, 1], 0).values()))
        assert (losses.device.type, losses.dtype) == ("cuda", torch.float32)
        assert math.isfinite(losses.sum().item())
        trainer.model.eval()
        with torch.no_grad():
            assert 0 <= min(trainer.validate().values()) <= 1
    assert not lookups


def test_anomaly_is_fitted_on_cuda(tmp_path):
    write_sorted_parts(tmp_path / "parts", 8)
    session = make_session(tmp_path / "run", PatchParams(image_size=56), device="cuda")
    session.cache.mkdir()
    GoodParts.validate(tmp_path / "parts").write(session.run / files.DATASET)
    with fake_cuda():
        trainer = small_models.anomaly(replace(session, device=DEVICE))
        assert trainer.fit()["images"] > 0
        assert trainer.model.anomaly.late.points.is_cuda


@pytest.mark.parametrize("name", ["owlvit", "sam3"])
def test_with_transformers_default_a_detector_on_cuda_would_go_online(
    session_for, name, monkeypatch
):
    """So the test above does guard `use_kernels=False`."""
    real = PreTrainedModel.from_pretrained.__func__
    by_default = classmethod(lambda *a, use_kernels, **options: real(*a, **options))
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", by_default)
    session = session_for(name)
    with fake_cuda():
        model = RECIPES[name][0](session).model
        with pytest.raises(ValueError, match="kernels-community"):
            model.train()


@pytest.mark.parametrize("name", ["compact", "owlvit", "sam3", "trm"])
def test_an_export_from_cuda_leaves_nothing_there_to_trace(session_for, name, monkeypatch):
    class Traced(Exception):
        pass

    def trace(model, method, inputs, *_):
        outputs = method(*(example for example, _ in inputs.values()))
        if "input_ids" not in inputs or name == "trm":  # Not the text encoder, which comes first.
            raise Traced({output.device.type for output in outputs})

    for module in ("detection.export", "export.image_graph", "recipes.trm.recipe"):
        monkeypatch.setattr(f"coach_trainer.{module}.trace", trace)
    session = session_for(name)
    with fake_cuda():
        trainer = RECIPES[name][0](session)
        trainer.model.eval()
        with pytest.raises(Traced, match=r"^{'cpu'}$"):
            trainer.export()
    assert (session.run / files.REFERENCE).exists()


def test_sam3s_export_asks_many_classes_in_chunks_and_finds_the_same(
    session_for, dataset, monkeypatch
):
    for split in ("train", "valid"):
        with edit_labels(dataset, split) as coco:
            more = "abcdefghijklm"[len(coco["categories"]) :]
            coco["categories"] += [{"id": 100 + ord(name), "name": name} for name in more]
    session, asked = session_for("sam3"), []
    monkeypatch.setattr("coach_trainer.detection.recipe.export_detector", lambda *_: [])
    real = sam3.Sam3Detector.detect
    monkeypatch.setattr(sam3.Sam3Detector, "detect", lambda *a: asked.append(len(a[3])) or real(*a))

    def reference():
        trainer = sam3.recipe(replace(session, device=torch.device("cpu")))
        trainer.model.eval()
        trainer.export()
        found = read_json(session.run / files.REFERENCE)["results"]
        return sorted((one["image_id"], one["category_id"], one["score"]) for one in found)

    in_chunks = reference()
    monkeypatch.setattr(detector_graph, "_PROMPTS_WITH_MASKS", 13)
    assert np.array(in_chunks) == pytest.approx(np.array(reference()), abs=1e-4)
    assert asked == [5, 5, 3, 5, 5, 3, 13, 13]


def test_a_card_that_pytorch_has_no_code_for_is_named_before_training(session_for, monkeypatch):
    job = session_for("trm").job
    card = {
        "set_device": int,
        "get_device_name": lambda: "V100",
        "get_arch_list": lambda: ["sm_75"],
    }
    no_code = mock.Mock(side_effect=RuntimeError("CUDA error: no kernel image is available"))
    monkeypatch.setattr(FakeCuda, "add", no_code)
    named = pytest.raises(SetupError, match=r"cannot compute on V100: .*It has code for sm_75")
    with fake_cuda((7, 0)), mock.patch.multiple(torch.cuda, **card), named:
        confirm_device(job)
