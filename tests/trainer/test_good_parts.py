"""Fitting `anomaly` to synthetic patch features: near-duplicates, and faulty images among them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from coach_trainer.recipes import anomaly
from coach_trainer.recipes.classifier import groups_of

WIDTH, SIDE = 32, 12


def part(seed, noise=0.02, defect=False):
    """Each has a surface of its own. There are five kinds of defect."""
    generator = torch.Generator().manual_seed(seed)
    patches = noise * torch.randn(SIDE, SIDE, WIDTH, generator=generator)
    if defect:
        patches[seed % 10 : seed % 10 + 2, 3:5, 2 + seed % 5] += 0.4
    return patches


@pytest.fixture
def fit(monkeypatch):
    monkeypatch.setattr(anomaly, "_BANK", 1536)
    monkeypatch.setattr(anomaly, "_SCREENING_BANK", 1024)

    def fit(features, corrected=()):
        """Return each image's held-out record, and the model. The last five are valid."""
        torch.manual_seed(0)
        samples = [
            SimpleNamespace(features=one, is_corrected=row in corrected)
            for row, one in enumerate(features)
        ]
        trainer, scores = object.__new__(anomaly.AnomalyTrainer), []
        trainer.train = SimpleNamespace(samples=samples[:-5])
        trainer.valid = SimpleNamespace(samples=samples[-5:], is_faulty=lambda sample: False)
        trainer.session = SimpleNamespace(device="cpu", track=lambda task, items: items)
        trainer.model = anomaly.MemoryBank(SimpleNamespace(width=WIDTH))
        trainer._features, trainer.keep_scores = lambda sample: sample.features, scores.extend
        trainer.fit()
        return scores, lambda one: trainer.model.head(one[None] - trainer.model.mean)[0].item()

    return fit


def flagged(scores):
    return [row for row, one in enumerate(scores) if one.looks_faulty]


def test_a_quarter_of_faulty_images_are_named_and_not_learnt(fit):
    scores, score = fit([part(seed, defect=seed % 4 == 0) for seed in range(40)])
    assert flagged(scores) == list(range(0, 40, 4))
    assert score(part(99, defect=True)) > 1.5 * score(part(98))


def test_an_image_that_a_person_called_good_is_learnt(fit):
    scores, score = fit([part(seed, defect=seed == 3) for seed in range(30)], corrected=[3])
    assert flagged(scores) == []
    assert score(part(3, defect=True)) < 1.2 * score(part(98))


def test_a_rougher_variant_is_not_taken_for_faulty(fit):
    rough = [part(seed, 0.03) + 0.1 * torch.eye(WIDTH)[1] for seed in range(12)]
    assert len(flagged(fit([*rough, *map(part, range(12, 40))])[0])) <= 1


def test_near_duplicates_do_not_vouch_for_each_other(fit):
    bursts = [part(seed // 3) + part(100 + seed, noise=0.002) for seed in range(24)]
    scores, score = fit(bursts)
    assert [one.near_duplicates for one in scores] == [2] * 24
    new = np.mean([score(part(seed)) for seed in range(200, 220)])
    assert np.mean([one.score for one in scores]) == pytest.approx(new, rel=0.05)
    assert score(bursts[0]) < 0.95 * new


def test_a_group_never_outgrows_its_limit():
    chain = [[1], [0, 2], [3, 1], [2], []]
    assert (groups_of(chain, 4), groups_of(chain, 2)) == ([0, 0, 0, 0, 4], [0, 0, 2, 2, 4])


@pytest.mark.parametrize("is_suspect", [True, False])
def test_a_defect_that_two_suspect_images_share_is_dropped_from_the_bank(is_suspect):
    torch.manual_seed(0)
    points, owners = 0.02 * torch.randn(6144, 8), torch.arange(6144) % 96
    points[:2] += 0.3  # The defect, in images 0 and 1.
    points[2:22] -= 0.3  # A feature that 20 good parts have.
    patches = anomaly._Patches(points, owners)
    bank = anomaly._denoised(patches, patches, (torch.arange(96) < 24) & is_suspect)
    levels = bank.points.mean(dim=1)
    assert (len(levels), bool((levels > 0.2).any())) == (6144, not is_suspect)
    assert (levels < -0.2).any()
