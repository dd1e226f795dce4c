import pytest
import torch

from coach_pipeline import OwlVitParams
from coach_trainer.detection.boxes import iou_and_giou, pairwise_iou
from coach_trainer.detection.refiner import Refiner, _crops
from coach_trainer.detection.views import Target
from coach_trainer.loop import Loop
from coach_trainer.loop.weights import load_weights
from coach_trainer.recipes import owlvit
from tests.support.sessions import make_session

PROMPTS = torch.eye(3)


def test_a_crop_shows_its_box_and_flips_with_a_negative_extent():
    images = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    centres, extents = torch.tensor([0.25, 0.75]), torch.tensor([[0.5, 0.5], [-0.5, 0.5]])
    crops = _crops(images, centres.expand(2, 2, 2), extents.expand(2, 2, 2))
    expected = images[1, 32:, :32].permute(2, 0, 1) / 64 - 2
    assert torch.allclose(crops[2], expected, atol=1e-4)
    assert torch.allclose(crops[3], expected.flip(-1), atol=1e-4)


def test_pairwise_iou_is_the_plain_one():
    boxes = torch.rand(2, 5, 2, 2).sort(dim=2).values.flatten(2)
    assert torch.allclose(
        pairwise_iou(boxes), iou_and_giou(boxes[:, :, None], boxes[:, None])[0], atol=1e-5
    )


def test_it_learns_to_tighten_boxes_and_judges_only_its_own_classes():
    torch.manual_seed(0)
    images = torch.zeros(1, 100, 100, 3, dtype=torch.uint8)
    images[0, 10:40, 20:40, 0] = images[0, 60:80, 50:90, 2] = 255
    truth = torch.tensor([[0.2, 0.1, 0.4, 0.4], [0.5, 0.6, 0.9, 0.8]])
    rough = torch.cat([truth + 0.025, torch.tensor([[0.6, 0.1, 0.8, 0.3]])])[None]
    refiner = Refiner(OwlVitParams(), crops=32)
    refiner.learn_classes(["red", "blue"], PROMPTS[:2])
    optimiser = torch.optim.Adam(refiner.parameters(), 2e-3)
    target = Target(torch.tensor([0, 1]), truth, [None, None])
    for _ in range(100):
        optimiser.zero_grad()
        sum(refiner.losses(images, rough, torch.ones(1, 3), [target]).values()).backward()
        optimiser.step()
    boxes, scores = refiner.eval().opinion(images, rough, torch.full((1, 3, 3), 0.123), PROMPTS)
    assert (iou_and_giou(boxes[0, :2], truth)[0] > iou_and_giou(rough[0, :2], truth)[0] + 0.1).all()
    assert (scores[0, :, :2] > 0.5).tolist() == [[True, False], [False, True], [False, False]]
    assert scores[0, :, 2].tolist() == pytest.approx([0.123] * 3)


@pytest.mark.parametrize(("before", "after"), [(0, 8), (8, 0), (8, 16)])
def test_a_run_can_start_from_one_with_or_without_it(
    tmp_path, dataset, small_owlvit, before, after
):
    def build(crops):
        params = OwlVitParams(image_size=64, num_epochs=1, refiner_crops=crops)
        return owlvit.recipe(
            make_session(tmp_path / "run", params, base=small_owlvit, dataset=dataset)
        )

    Loop(first := build(before), tmp_path / "run").train()
    load_weights((second := build(after)).model, tmp_path / "run/model.pt", second.optional_weights)
    ours, theirs = second.model.state_dict(), first.model.state_dict()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours.keys() & theirs.keys())
