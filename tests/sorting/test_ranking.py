"""The order, on made-up features, and the features themselves."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import Dinov2Model

from coach_pipeline.contract.events import ignore
from coach_pipeline.sorting.backbone import load_backbone
from coach_pipeline.sorting.clicks import Click, heat_outline, hot_box, hottest
from coach_pipeline.sorting.ranking import Bank, Ranking
from coach_pipeline.training.base_weights import find_fetched
from coach_runtime.images.masks import decode_mask
from coach_trainer.pretrained import IMAGENET, normalise

WIDTH = 48
DIRT, DENT = np.eye(WIDTH, dtype=np.float32)[:2]


def odd_patches(marks, count=80):
    """Photos of noise. `marks` adds a vector to four patches of some, after the bank's 32."""
    random = np.random.default_rng(0)
    features = random.normal(size=(count, 10, 10, WIDTH)).astype(np.float32)
    for row, mark in marks.items():
        features[row, 2:4, 5:7] = features[row, 2:4, 5:7] / 4 + mark
    bank = Bank(features[:32])
    return [bank.find_odd(one, row if row < 32 else None) for row, one in enumerate(features)]


def order(odd, good=(), faulty=()):
    ranked = np.argsort(-Ranking().score(odd, good, faulty).deviations).tolist()
    return [row for row in ranked if row not in (*good, *faulty)]


def test_the_odd_photos_come_first_with_their_place_marked():
    odd = odd_patches({5: 20 * DIRT, 50: 14 * DENT})
    assert order(odd)[:2] == [5, 50]
    assert hot_box(odd[50].heat, (100, 200)) == [50, 40, 70, 80]


def test_a_good_answer_excuses_its_like():
    odd = odd_patches({40: 20 * DIRT, 41: 20 * DIRT, 50: 14 * DENT})
    assert order(odd)[2] == 50
    after = order(odd, good=[40])
    assert (after[0], after.index(41) > 10) == (50, True)


def test_a_faulty_answer_brings_a_fainter_one_of_its_kind_forward():
    odd = odd_patches({40: 20 * DENT, 50: 10 * DENT, 60: 12 * DIRT})
    assert order(odd)[:2] == [40, 60]
    assert order(odd, faulty=[40])[0] == 50


def test_the_kept_distances_give_what_a_fresh_start_does():
    odd = odd_patches({40: 20 * DIRT, 41: 20 * DIRT, 50: 14 * DENT})
    ranking = Ranking()
    steps = [(45, [], []), (60, [40], [3]), (80, [40, 7], [3, 50]), (80, [7], [50])]
    for count, good, faulty in steps:
        kept, fresh = (one.score(odd[:count], good, faulty) for one in (ranking, Ranking()))
        assert kept.deviations == pytest.approx(fresh.deviations, abs=0.01)


def test_odd_photos_are_grouped_by_their_defect_and_no_photo_twice():
    odd = odd_patches({40: 22 * DIRT, 41: 18 * DENT, 42: 20 * DIRT, 43: 17 * DENT})
    groups = Ranking().score(odd, [], []).groups(order(odd), 99)
    assert groups[:2] == [[40, 42], [41, 43]]
    rows = [row for group in groups for row in group]
    assert (len(rows) == len(set(rows)) > 70, max(map(len, groups))) == (True, 24)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("spread", [0, 1])
def test_a_few_photos_or_blank_ones_still_have_an_order(count, spread):
    features = np.random.default_rng(0).normal(0, spread, (count, 4, 4, WIDTH)).astype(np.float32)
    bank = Bank(features)
    odd = [bank.find_odd(one, row) for row, one in enumerate(features)]
    assert np.isfinite(Ranking().score(odd, [], [0]).deviations).all()


def test_the_hottest_place_is_the_middle_of_a_warm_ring_and_not_a_warmer_area_far_off():
    heat = np.zeros((12, 12), np.float32)
    heat[2:5, 2:5] = 6
    heat[3, 3], heat[2, 2], heat[8:, 8:] = 5, 8, 7
    assert hottest(heat, (120, 120)) == Click(35, 35)


def test_clicks_grow_and_shrink_the_heat_maps_outline():
    heat = np.zeros((10, 10), np.float32)
    heat[3:6, 1:8] = 10, 11, 10, 8, 4, 3, 3
    heat[8, 8] = 9

    def covered(*clicks):
        mask = decode_mask(heat_outline(heat, (100, 100), [hottest(heat, (100, 100)), *clicks]))
        return [bool(mask[y, x]) for x, y in ((25, 45), (45, 45), (65, 45), (85, 85))]

    assert covered() == [True, True, False, False]
    assert covered(Click(65, 45)) == [True, True, True, False]
    assert covered(Click(45, 45, False)) == [True, False, False, False]


@pytest.mark.weights
@pytest.mark.parametrize(
    ("across", "rows", "columns", "least"),
    # Pillow resamples the position embeddings more smoothly, for any grid but the weights' own.
    [(1, 37, 37, 0.9999), (2, 10, 14, 0.9)],
)
def test_the_graph_gives_the_features_that_transformers_does(across, rows, columns, least):
    noise = np.random.default_rng(0).integers(0, 255, (6, 20, 3), np.uint8)
    pixels = np.array(Image.fromarray(noise).resize((14 * across * columns, 14 * rows)))
    tiles = np.stack(np.split(pixels, across, axis=1))
    ours = load_backbone(ignore).features(tiles[None])

    model = Dinov2Model.from_pretrained(find_fetched("facebook/dinov2-small"))
    with torch.no_grad():
        states = model(normalise(torch.tensor(tiles), *IMAGENET), output_hidden_states=True)
    layers = [torch.layer_norm(states.hidden_states[n][:, 1:], [384]) for n in (6, 9)]
    theirs = np.hstack(torch.cat(layers, dim=2).reshape(across, rows, columns, -1).numpy())
    assert ours.shape == theirs.shape
    cosines = torch.cosine_similarity(torch.tensor(ours), torch.tensor(theirs), dim=2)
    assert cosines.min() > least
