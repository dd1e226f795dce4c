"""Fitting `compact`'s head for unknown defects to synthetic features."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from coach_pipeline.contract.labels import Annotation
from coach_trainer.recipes.compact.unknown import UnknownHead, fit_unknown

WIDTH, SIDE, PIXELS = 8, 24, 192
PIT, STAIN = 0, 1  # The feature that each changes.


def part(seed, defect=None, is_labelled=False):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(1, WIDTH, SIDE, SIDE, generator=generator)
    if defect is not None:
        features[0, defect, 4:8, 12:16] += 6
    labels = [Annotation(0, (96, 32, 32, 32))] * is_labelled
    return SimpleNamespace(features=features, width=PIXELS, height=PIXELS, annotations=labels)


def fitted(train, valid=()):
    torch.manual_seed(0)
    head = UnknownHead(WIDTH)
    session = SimpleNamespace(track=lambda task, items: items, device="cpu")
    scores = fit_unknown(
        head, train, valid, lambda one: [((0, 0, PIXELS, PIXELS), one.features)], session
    )
    return head, scores


def test_a_new_kind_stands_out_in_its_place_and_a_labelled_kind_does_not():
    pits = [part(seed, PIT, is_labelled=True) for seed in range(20, 40)]
    head, scores = fitted([*map(part, range(20)), *pits])
    stain = head(part(99, STAIN).features)[0]
    assert stain.max() > 2 * max(scores)
    assert divmod(stain.argmax().item(), SIDE // 2) == pytest.approx((2.5, 6.5), abs=1)
    assert head(part(99, PIT).features).max() < 1.2 * max(scores)


def test_the_training_images_score_as_new_ones_do_though_each_has_a_near_duplicate():
    head, scores = fitted([part(seed // 2) for seed in range(32)])
    new = [head(part(seed).features).max().item() for seed in range(100, 140)]
    assert np.median(scores) == pytest.approx(np.median(new), rel=0.1)


def test_a_labelled_object_in_valid_does_not_raise_the_threshold():
    _, scores = fitted([*map(part, range(20))], [part(99, STAIN, is_labelled=True)])
    assert scores[-1] < 1.2 * max(scores[:-1])
