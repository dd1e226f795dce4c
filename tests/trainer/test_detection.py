"""The trainer's detection parts, with both architectures."""

import shutil
import tempfile

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from coach_pipeline import ModelError, OwlVit, OwlVitParams, Sam3Params, SettingsError
from coach_pipeline.contract.labels import Annotation, Sample
from coach_pipeline.training.base_weights import find_fetched
from coach_runtime.images.masks import encode_mask
from coach_runtime.models.tokenizer import tokenize
from coach_trainer.detection.boxes import iou_and_giou
from coach_trainer.detection.losses import match
from coach_trainer.detection.model import unrelated_prompts
from coach_trainer.detection.views import View, training_view
from coach_trainer.loop import Loop
from coach_trainer.recipes import owlvit
from coach_trainer.recipes.sam3 import model as sam3
from tests.support.helpers import edit_labels
from tests.support.sessions import make_session


@pytest.fixture(params=["owlvit", "sam3"])
def build(request, tmp_path, dataset):
    """Builds either recipe's trainer half on `dataset`."""
    module, params_type, options = {
        "owlvit": (owlvit, OwlVitParams, {"image_size": 96}),
        "sam3": (sam3, Sam3Params, {}),
    }[request.param]
    small = request.getfixturevalue(f"small_{request.param}")

    def build(base=small, **params):
        session = make_session(
            tmp_path / "run", params_type(**options | params), base=base, dataset=dataset
        )
        return module.recipe(session), session

    build.base = small
    return build


def test_giou_of_known_boxes():
    iou, giou = iou_and_giou(
        torch.tensor([0.0, 0, 2, 2]), torch.tensor([[1.0, 1, 3, 3], [3, 0, 4, 2]])
    )
    assert iou.tolist() == pytest.approx([1 / 7, 0])
    assert giou.tolist() == pytest.approx([1 / 7 - 2 / 9, -2 / 8])


def test_matching_is_one_to_one_and_survives_a_nan():
    truth = torch.tensor([[0.1, 0.1, 0.3, 0.3], [0.15, 0.1, 0.35, 0.3]])
    boxes = torch.stack([truth[1] + 0.1, torch.tensor([0.8, 0.8, 0.9, 0.9]), truth[0]])
    assert [t.tolist() for t in match(torch.zeros(3, 1), boxes, truth)] == [[0, 2], [1, 0]]
    assert len(match(torch.full((3, 1), torch.nan), boxes, truth)[0]) == 2


@pytest.mark.parametrize("index", range(8))
def test_boxes_and_masks_follow_their_pixels_into_every_view(index):
    mask = np.zeros((100, 200), bool)
    mask[25:45, 50:110] = True
    objects = (Annotation(0, (50, 25, 60, 20), mask=encode_mask(mask)), Annotation(1, (9, 9, 0, 5)))
    sample = Sample(
        1, "", "", "ab" * 32, 200, 100, (*objects, Annotation(1, (1, 1, 90, 90), crowd=True))
    )
    params = OwlVitParams(horizontal_flips=True, vertical_flips=True)
    view = training_view(sample, (0, 0, 200, 100), index, params)
    seen, target = (
        view.of_image(Image.fromarray(mask)),
        view.target(sample, 50),
    )
    assert target.labels.tolist() == [0]
    assert (target.boxes[0] * torch.tensor(seen.size * 2)).tolist() == pytest.approx(
        seen.getbbox(), abs=1e-3
    )
    cells = Image.fromarray(target.masks[0].numpy() > 0.5).getbbox()
    assert (target.boxes[0] * 50).tolist() == pytest.approx(cells, abs=1)
    assert (view == View((0, 0, 200, 100))) == (index == 0)


def test_a_class_is_never_its_own_negative():
    assert {"owl", "drum"} <= set(unrelated_prompts(["scratch"])) - set(
        unrelated_prompts(["Owls", "oil_drum"])
    )


def test_frozen_layers_run_once_per_view_across_epochs_and_runs(build, tmp_path):
    def images_seen():
        recipe, _ = build(num_epochs=3, views=2)
        frozen, counts = recipe.model.frozen_features, []
        recipe.model.frozen_features = lambda images: counts.append(len(images)) or frozen(images)
        history = Loop(recipe, tempfile.mkdtemp(dir=tmp_path)).train()
        return sum(counts), history.final_loss

    count, loss = images_seen()
    assert count == 3 * 2 + 2
    assert images_seen() == (0, loss)
    for path in (tmp_path / "cache").rglob("*.bin"):
        path.write_bytes(path.read_bytes()[:-9])
    assert images_seen() == (count, pytest.approx(loss, rel=1e-3))


@pytest.mark.parametrize("negative_prompts", [0, 3])
def test_background_images_give_a_finite_loss_that_trains(build, dataset, negative_prompts):
    with edit_labels(dataset) as coco:
        coco["annotations"] = [a for a in coco["annotations"] if a["image_id"] == 3]
    recipe, _ = build(negative_prompts=negative_prompts)
    loss = sum(recipe.losses([0, 1], epoch=0).values())
    loss.backward()
    assert 0 < loss < 1e4
    assert any(w.grad is not None and w.grad.any() for w in recipe.model.parameters())


def test_a_step_works_in_bf16(build):
    recipe, _ = build()
    with torch.autocast("cpu", torch.bfloat16):
        torch.manual_seed(0)
        mixed = sum(recipe.losses([0, 1], epoch=0).values())
    mixed.backward()
    torch.manual_seed(0)
    assert mixed.item() == pytest.approx(
        sum(recipe.losses([0, 1], epoch=0).values()).item(), rel=0.1
    )


@pytest.mark.parametrize(
    ("corrupt", "fault"),
    [
        (lambda weights, name: weights.pop(name), "1 missing keys"),
        (lambda weights, name: weights.update(stray=torch.zeros(1)), "1 unexpected keys"),
        (lambda weights, name: weights.update({name: torch.zeros(7, 7)}), "1 mismatched keys"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_never_filled_at_random(build, tmp_path, corrupt, fault):
    base = shutil.copytree(build.base, tmp_path / "base")
    weights = {k: v.clone() for k, v in load_file(base / "model.safetensors").items()}
    corrupt(weights, min(weights))
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match=fault):
        build(base)


@pytest.mark.parametrize(
    ("prompt", "cause"), [("x" * 40, "42 tokens"), ("PIT", "read the same"), (" ", "empty")]
)
def test_an_unusable_class_prompt_is_refused_before_training(build, prompt, cause):
    with pytest.raises(SettingsError, match=f"{cause}.*prompts:"):
        build(prompts={"scratch": prompt})


@pytest.mark.weights
def test_untuned_owlvit_equals_transformers(tmp_path, dataset):
    from transformers import OwlViTForObjectDetection, OwlViTProcessor

    base, prompts = find_fetched(OwlVit.base_model), ["a scratch", "pit"]
    image = Image.open(next(dataset.glob("train/*.jpg")))
    inputs = OwlViTProcessor.from_pretrained(base)(
        text=[prompts], images=image, size={"height": 384, "width": 384}, return_tensors="pt"
    )
    ours = owlvit.OwlVitDetector(OwlVitParams(), make_session(tmp_path, OwlVitParams(), base=base))
    with torch.no_grad():
        expected = OwlViTForObjectDetection.from_pretrained(base)(
            **inputs, interpolate_pos_encoding=True
        )
        features = ours.frozen_features(torch.from_numpy(ours.preprocessing.apply(image))[None])
        text = ours.encode_prompts(*map(torch.from_numpy, tokenize(ours.tokenizer, prompts)))
        logits, boxes = ours(features, text)
    assert torch.allclose(logits, expected.logits, atol=1e-2)
    assert torch.allclose(boxes[..., 2:] - boxes[..., :2], expected.pred_boxes[..., 2:], atol=1e-3)


def test_a_prompt_for_a_class_that_is_not_there_is_refused(build):
    with pytest.raises(SettingsError, match="Did you mean 'scratch'"):
        build(prompts={"scrach": "mark"})
