"""Fitting an `AnomalyHead` to synthetic patch features."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from coach_runtime.images.contrast import CHANNELS
from coach_runtime.models.patch_graph import MAX_EXAMPLES
from coach_trainer.anomaly.bank import Patches, is_noise
from coach_trainer.anomaly.fitting import Fitting
from coach_trainer.anomaly.head import AnomalyHead, Features
from coach_trainer.recipes.classifier import groups_of

WIDTH, SIDE = 32, 12
AXIS = torch.eye(WIDTH)


def part(seed, noise=0.02, defect=False):
    """Each has a surface of its own. There are five kinds of defect."""
    generator = torch.Generator().manual_seed(seed)
    patches = noise * torch.randn(SIDE, SIDE, WIDTH, generator=generator)
    if defect:
        patches[seed % 10 : seed % 10 + 2, 3:5, 2 + seed % 5] += 0.4
    return patches


def sample_of(patches, contrast=None, is_corrected=False):
    contrast = torch.full([SIDE * SIDE, CHANNELS], 4.0) if contrast is None else contrast
    features = Features.of([patches, patches], contrast)
    return SimpleNamespace(features=features, is_corrected=is_corrected)


class Fitted:
    """A head that has learnt those good parts, of which the last five are valid."""

    def __init__(self, good, corrected=(), faulty=(), contrast=None):
        torch.manual_seed(0)
        samples = [sample_of(one, contrast, row in corrected) for row, one in enumerate(good)]
        self.head = AnomalyHead(WIDTH, SIDE * SIDE)
        session = SimpleNamespace(track=lambda task, items: items)
        fitting = Fitting(self.head, session, lambda sample: sample.features)
        looks_faulty, _ = fitting.learn_good(samples, len(samples) - 5)
        for one in faulty:
            fitting.learn_faulty(sample_of(one), None)
        self.fit = fitting.calibrate(samples, looks_faulty)
        self.examples = (torch.arange(MAX_EXAMPLES) < len(faulty)).float()
        self.flagged = np.flatnonzero(looks_faulty).tolist()
        self.highest = np.delete(self.fit.scores, self.flagged).max()

    def look(self, patches, contrast=None, examples=1.0):
        return self.head(sample_of(patches, contrast).features, examples * self.examples)

    def score(self, patches, **options):
        return self.look(patches, **options)[0].item()


def test_a_quarter_of_faulty_images_are_named_and_not_learnt():
    fitted = Fitted([part(seed, defect=seed % 4 == 0) for seed in range(40)])
    assert fitted.flagged == list(range(0, 40, 4))
    assert fitted.score(part(99, defect=True)) > 1.5 * fitted.score(part(98))


def test_an_image_that_a_person_called_good_is_learnt():
    fitted = Fitted([part(seed, defect=seed == 3) for seed in range(30)], corrected=[3])
    assert fitted.flagged == []
    assert fitted.score(part(3, defect=True)) < 1.2 * fitted.score(part(98))


def test_a_rougher_variant_is_not_taken_for_faulty():
    rough = [part(seed, 0.03) + 0.1 * AXIS[1] for seed in range(12)]
    assert len(Fitted([*rough, *map(part, range(12, 40))]).flagged) <= 1


def test_near_duplicates_do_not_vouch_for_each_other():
    bursts = [part(seed // 3) + part(100 + seed, noise=0.002) for seed in range(24)]
    fitted = Fitted(bursts)
    assert fitted.fit.near_duplicates == [2] * 24
    new = np.mean([fitted.score(part(seed)) for seed in range(200, 220)])
    assert np.mean(fitted.fit.scores) == pytest.approx(new, rel=0.05)
    assert fitted.score(bursts[0]) < 0.95 * new


def test_a_few_images_that_each_have_a_look_of_their_own_score_as_new_ones_do():
    def own_look(seed):
        return part(seed) + part(500 + seed, noise=0.01)[:, :1]

    fitted = Fitted([own_look(seed) for seed in range(14)])
    new = np.mean([fitted.score(own_look(seed)) for seed in range(200, 240)])
    assert np.mean(fitted.fit.scores) == pytest.approx(new, rel=0.05)


def assembly(seed, corners=((1, 1), (1, 8)), turns=0):
    """Two components, whose patches are as ordinary as the background's."""
    patches = part(seed)
    for row, column in corners:
        patches[row : row + 3, column : column + 3] += 0.3 * AXIS[0]
    return patches.rot90(turns)


@pytest.mark.parametrize("ways", [1, 4], ids=["in a fixture", "turned"])
def test_a_missing_or_misplaced_component_is_found_where_it_should_be(ways):
    fitted = Fitted([assembly(seed, turns=seed % ways) for seed in range(40)])
    assert fitted.score(assembly(99, turns=ways - 1)) < 1.1 * fitted.highest
    for corners in ([(1, 1)], [(1, 1), (8, 8)], [(1, 1), (4, 8)]):
        assert fitted.score(assembly(99, corners)) > 1.5 * fitted.highest
    _, heatmap = fitted.look(assembly(99, [(1, 1), (1, 8), (5, 5)]))
    assert divmod(heatmap.argmax().item(), SIDE) == pytest.approx((6, 6), abs=1)


def test_a_part_that_is_turned_is_faulty_if_no_good_one_was():
    fitted = Fitted([assembly(seed) for seed in range(30)])
    assert fitted.score(assembly(99, turns=2)) > 1.5 * fitted.highest


def test_a_speck_is_found_on_a_plain_surface_though_components_have_more_contrast():
    usual = torch.where(assembly(0)[..., :1] > 0.15, 90.0, 4.0).flatten(0, 1).repeat(1, CHANNELS)
    fitted = Fitted([assembly(seed) for seed in range(30)], contrast=usual)
    with_speck = usual.index_fill(0, torch.tensor([9 * SIDE + 5]), 40)
    score, heatmap = fitted.look(assembly(99), with_speck)
    assert fitted.score(assembly(99), contrast=usual) < 1.1 * fitted.highest < score
    assert divmod(heatmap.argmax().item(), SIDE) == (9, 5)


def test_one_faulty_part_teaches_its_kind_and_costs_other_kinds_little():
    def faulty(seed, kind, strength):
        patches = part(seed)
        patches[seed % 9 : seed % 9 + 2, 3:5] += strength * AXIS[kind]
        return patches

    good = [part(seed) for seed in range(40)]
    before = Fitted(good)
    after = Fitted(good, faulty=[faulty(50, 7, 0.3)])

    def caught(fitted, kind, strength, **options):
        scores = [fitted.score(faulty(seed, kind, strength), **options) for seed in range(60, 80)]
        return np.mean(np.array(scores) > fitted.highest)

    assert caught(after, 7, 0.09) >= caught(before, 7, 0.09) + 0.3
    assert caught(after, 7, 0.09, examples=0.0) <= caught(before, 7, 0.09)
    assert caught(after, 20, 0.18) == caught(before, 20, 0.18) == 1


def test_a_group_never_outgrows_its_limit():
    chain = [[1], [0, 2], [3, 1], [2], []]
    assert (groups_of(chain, 4), groups_of(chain, 2)) == ([0, 0, 0, 0, 4], [0, 0, 2, 2, 4])


@pytest.mark.parametrize("is_suspect", [True, False])
def test_a_defect_that_two_suspect_images_share_is_dropped_from_the_bank(is_suspect):
    torch.manual_seed(0)
    points = 0.02 * torch.randn(6144, 8)
    points[:2] += 0.3  # The defect, in images 0 and 1.
    points[2:22] -= 0.3  # A feature that 20 good parts have.
    patches = Patches(points, torch.arange(6144) % 96)
    levels = points[~is_noise(patches, patches, (torch.arange(96) < 24) & is_suspect)].mean(dim=1)
    assert bool((levels > 0.2).any()) != is_suspect
    assert (levels < -0.2).any()
