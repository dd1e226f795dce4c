"""The true SAM 3 architecture at a small size, through podman, LoRA, export and ONNX Runtime."""

import itertools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from transformers import Sam3Config
from transformers.models.sam3.modeling_sam3 import Sam3Model

from coach_pipeline import (
    ImagePrompt,
    InputError,
    LoraPreset,
    ModelError,
    RunContext,
    Sam3,
    Sam3Params,
    Trainer,
)
from coach_pipeline.datasets.synthetic import write_synthetic_scratches
from coach_pipeline.home.exported_folder import export_version
from coach_pipeline.home.gate import Decision
from coach_pipeline.home.registry import Registry
from coach_pipeline.reporting.summary import Summary
from coach_pipeline.tasks.scores import Scores
from coach_runtime.images.masks import decode_mask
from coach_trainer.detection.model import add_lora
from coach_trainer.loop import Loop
from coach_trainer.recipes.sam3.losses import ImagePromptPair, layer_losses
from coach_trainer.recipes.sam3.model import lora_targets, recipe
from tests.support.helpers import (
    ANNOTATIONS,
    ROOT,
    SHARED_DATA,
    edit_labels,
    link_slice,
    pycocotools_ap,
    read_json,
    run,
)
from tests.support.sessions import make_session
from tests.support.small_models import SAM3_MEMORISES


@pytest.fixture(scope="module")
def scratches(tmp_path_factory):
    """Eight images in valid. Train has six copies of each, so that few epochs are validated."""
    folder = tmp_path_factory.mktemp("sam3") / "datasets/scratches"
    write_synthetic_scratches(folder, train=0, valid=8, boldness=6)
    valid = read_json(folder / "valid" / ANNOTATIONS)
    with edit_labels(folder) as coco:
        for copy, original in itertools.product(range(1, 7), valid["images"]):
            id_ = 10 * copy + original["id"]
            image = Image.open(folder / "valid" / original["file_name"])
            image.putpixel((copy, 0), (0, 0, 0))
            image.save(folder / f"train/{id_}.bmp")
            coco["images"].append(original | {"id": id_, "file_name": f"{id_}.bmp"})
            for one in valid["annotations"]:
                if one["image_id"] == original["id"]:
                    coco["annotations"].append(one | {"id": 10 * one["id"] + copy, "image_id": id_})
    return folder


@pytest.fixture(scope="module")
def tuned(scratches, small_sam3):
    """The manual's example, as written but for the weights and the parameters that they need."""
    work = scratches.parents[1]
    params = SAM3_MEMORISES | {"num_epochs": 20, "checkpoint": str(small_sam3)}
    example = (ROOT / "docs/text-prompts.md").read_text().split("```python\n")[1].split("```")[0]
    script = f"import os, sys; os.chdir({str(work)!r})\n"
    script += example.replace("num_epochs=20", f"**{params!r}")
    script += "print(sorted({'torch', 'dagster'} & set(sys.modules)), detections.masks.shape[1:])"
    (work / "part.jpg").symlink_to(min(scratches.glob("valid/*.jpg")))
    done = run(sys.executable, "-c", script, COACH_HOME=work / "home")
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(folder=work / "runs/first", printed=done.stdout.splitlines())


@pytest.fixture(scope="module")
def metrics(tuned):
    return Trainer(compare=False).evaluate(RunContext(tuned.folder)).metrics


@pytest.fixture(scope="module")
def model(tuned):
    return Sam3.load(tuned.folder, precision="fp32")


@pytest.fixture
def images(scratches):
    return sorted(scratches.glob("valid/*.jpg"))


@pytest.mark.parametrize(
    ("preset", "layers", "parameters"),
    [
        ("minimal", 54, 221_184),
        ("light", 124, 507_904),
        ("standard", 252, 2_605_056),
        ("full", 351, 6_037_544),
    ],
)
def test_presets_at_full_size(preset, layers, parameters):
    with torch.device("meta"):
        net = Sam3Model(Sam3Config()).requires_grad_(False)
        add_lora(net, lora_targets(LoraPreset(preset), net.config), rank=8, alpha=16)
    trained = {name: w.numel() for name, w in net.named_parameters() if w.requires_grad}
    assert (len(trained) // 2, sum(trained.values())) == (layers, parameters)
    assert not any(name.startswith(("text_encoder", "geometry_encoder")) for name in trained)


def test_a_pattern_that_matches_another_count_is_an_error():
    with pytest.raises(ModelError, match="matches 1 layers, not 2"):
        add_lora(torch.nn.Sequential(torch.nn.Linear(2, 2)), {r"\d": 2}, rank=1, alpha=1)


def test_an_absent_prompt_teaches_only_presence_and_a_sure_one_stays_finite():
    logits = torch.zeros(2, 3, requires_grad=True)
    presence = torch.tensor([18.0, 18.0], requires_grad=True)
    box = torch.tensor([[0.1, 0.1, 0.5, 0.5]])
    pairs = [ImagePromptPair(0, 0, box, [None]), ImagePromptPair(0, 1, box[:0], [])]
    terms, _ = layer_losses(logits, box.expand(2, 3, 4), presence, pairs)
    sum(terms.values()).backward()
    assert [(logits.grad[0] < 0).sum(), (logits.grad[0] > 0).sum()] == [1, 2]
    assert not logits.grad[1].any()
    assert presence.grad.tolist() == pytest.approx([0, 5], abs=1e-6)
    assert (terms["l1"].item(), terms["giou"].item()) == pytest.approx((0, 0), abs=1e-6)


def gradients(tmp_path, base, dataset, **params):
    trainer = recipe(
        make_session(tmp_path / "run", Sam3Params(**params), base=base, dataset=dataset)
    )
    terms = trainer.losses([0, 1], epoch=0)
    sum(terms.values()).backward()
    return set(terms), {n: w.grad for n, w in trainer.model.named_parameters() if "lora_B" in n}


@pytest.mark.parametrize("preset", list(LoraPreset))
def test_every_adapter_learns_and_checkpointing_changes_nothing(
    tmp_path, small_sam3, dataset, preset
):
    terms, recomputed = gradients(tmp_path, small_sam3, dataset, lora_preset=preset)
    _, kept = gradients(
        tmp_path, small_sam3, dataset, lora_preset=preset, gradient_checkpointing=False
    )
    assert terms == {"l1", "giou", "class", "presence", "mask", "dice"}
    assert all(gradient.any() for gradient in recomputed.values())
    torch.testing.assert_close(recomputed, kept)


def test_boxes_alone_train_all_but_the_mask_decoder(tmp_path, small_sam3, dataset):
    with edit_labels(dataset) as coco:
        for annotation in coco["annotations"]:
            annotation["segmentation"] = []
    terms, found = gradients(tmp_path, small_sam3, dataset)
    assert terms == {"l1", "giou", "class", "presence"}
    assert all((gradient is None) == ("mask_decoder" in name) for name, gradient in found.items())


@pytest.mark.podman
class TestTuned:
    def test_the_manuals_example_prints_its_steps_and_imports_nothing_heavy(self, tuned):
        assert tuned.printed[0].startswith("1 ")
        assert tuned.printed[-1] == "[] (360, 480)"

    def test_it_learns_boxes_and_masks(self, tuned, metrics, scratches):
        assert metrics["ap50"] >= 0.9
        assert metrics["mask_ap50"] >= 0.7
        truth, results = (
            read_json(scratches / "valid" / ANNOTATIONS),
            read_json(tuned.folder / "predictions.json"),
        )
        assert (metrics["mask_ap"], metrics["mask_ap50"]) == pytest.approx(
            pycocotools_ap(truth, results, "segm")
        )

    def test_an_absent_prompt_finds_nothing(self, model, images, scratches):
        labels = read_json(scratches / "valid" / ANNOTATIONS)["annotations"]
        for id_, prompt in ((1, "scratch"), (2, "pit")):
            present = [
                any((a["image_id"], a["category_id"]) == (n, id_) for a in labels)
                for n in range(1, 9)
            ]
            assert not all(present)
            answers = model.infer_batch(images, prompt, min_confidence=0.3)
            assert [len(found) > 0 for found in answers] == present
        # From training's unrelated prompts: a random text encoder gives new words no meaning.
        unrelated = model.infer_batch(images, ["zebra", "piano", "volcano"])
        assert [found.masks.shape for found in unrelated] == [(0, 360, 480)] * 8

    def test_masks_have_the_images_size_and_the_licence_travels(
        self, tuned, model, images, small_sam3
    ):
        found = model.infer(images[0])
        assert found.masks.shape == found.to_supervision().mask.shape == (len(found), 360, 480)
        assert (decode_mask(found.to_coco()[0]["segmentation"]) == found.masks[0]).all()
        assert (tuned.folder / "BASE_MODEL_LICENSE").read_text() == (
            small_sam3 / "LICENSE"
        ).read_text()
        with pytest.raises(InputError, match="limit is 32"):
            model.infer(ImagePrompt(images[0], "x" * 31))

    def test_the_graph_sees_an_image_once_and_gives_only_kept_masks(self, tuned, model, images):
        graph = onnx.shape_inference.infer_shapes(onnx.load(tuned.folder / "model.onnx")).graph
        shapes = {value.name: value.type.tensor_type.shape for value in graph.value_info}
        patches = next(node for node in graph.node if node.op_type == "Conv")
        assert shapes[patches.output[0]].dim[0].dim_param == "batch"
        assert sum(node.op_type == "MultiHeadAttention" for node in graph.node) == 5

        pixels = [model.description.preprocessing.apply(Image.open(path)) for path in images[:3]]
        inputs = model.encode_prompts(("scratch", "pit", "dog"), 0.3, 100).chunks[0].inputs | {
            "prompt_cache": np.empty((0, 32, 64), "f")
        }
        outputs = model.run({"images": np.stack(pixels), **inputs})
        singles = model.infer_batch(images[:3], ["scratch", "pit", "dog"], min_confidence=0.3)
        assert outputs["masks"].shape == (3, max(map(len, singles)), 32, 32)
        for scores, single in zip(outputs["scores"], singles, strict=True):
            np.testing.assert_allclose(scores[: len(single)], single.scores, atol=1e-4)

    @pytest.mark.usefixtures("metrics")
    def test_its_exported_folder_gives_the_same_masks(self, tuned, images, tmp_path):
        registry = Registry(tmp_path / "models")
        registry.add(tuned.folder, Decision(candidate=Scores.of(Summary())), "A report.")
        export_version(registry, 1, folder := tmp_path / "shipped")
        line = json.loads(run(sys.executable, folder / "predict.py", images[0]).stdout)
        expected = Sam3.load(tuned.folder).infer(images[0]).mask_rles
        assert [one["segmentation"] for one in line["detections"]] == list(expected) != []

    def test_it_equals_transformers_own_path(self, tuned, model, images, small_sam3, tmp_path):
        paths = [*images[:4], tmp_path / "tall.png", tmp_path / "small.png"]
        for path, size in zip(paths[4:], ((300, 700), (150, 60)), strict=True):
            Image.open(images[0]).resize(size).save(path)
        script, out = ROOT / "tests/support/sam3_reference.py", tmp_path / "expected.pt"
        arguments = [small_sam3, tuned.folder, out, "scratch", *paths]
        done = run(sys.executable, script, *arguments, PYTHONPATH=Path(sys.prefix, "reference"))
        assert done.returncode == 0, done.stderr
        # With another prompt beside it, to show that prompts do not leak into each other.
        ours = model.infer_batch(paths, ["pit", "scratch"], min_confidence=0.3)
        for found, expected in zip(ours, torch.load(out), strict=True):
            rows, order = found.labels == "scratch", expected["scores"].argsort(descending=True)
            boxes = expected["boxes"][order].numpy().clip(0, found.image_size_wh * 2)
            np.testing.assert_allclose(found.scores[rows], expected["scores"][order], atol=1e-4)
            np.testing.assert_allclose(found.boxes[rows], boxes, atol=0.5)
            for mask, twin in zip(
                found.masks[rows], expected["masks"][order].bool().numpy(), strict=True
            ):
                assert (mask & twin).sum() >= 0.99 * (mask | twin).sum() > 0
        assert sum((found.labels == "scratch").sum() for found in ours) >= 4


@pytest.mark.shared_data
def test_its_loss_falls_on_real_polygons(tmp_path, small_sam3):
    link_slice(SHARED_DATA / "car-damage", tmp_path / "data", train=48, valid=4)
    params = Sam3Params(num_epochs=2, learning_rate=2e-3, gradient_checkpointing=False)
    session = make_session(tmp_path / "run", params, base=small_sam3, dataset=tmp_path / "data")
    first, last = Loop(recipe(session), session.run).train().epochs
    assert last.loss < 0.9 * first.loss
    assert "mask_ap" in last.metrics
