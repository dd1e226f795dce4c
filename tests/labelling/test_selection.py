import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from coach_pipeline.labelling.selection import MARKED, NOVEL, choose
from coach_pipeline.tasks.detection.prelabels import polygons_of
from coach_runtime.images.masks import encode_mask, encode_window
from coach_runtime.verdicts.profile import Neighbours

RANDOM = np.random.default_rng(0)


def around(centre, count):
    return (RANDOM.normal(size=(count, 16)) + 8 * np.eye(16)[centre]).astype(np.float32)


def unlike_hashes(count):
    return RANDOM.integers(-100, 100, (count, 16, 16), np.int8)


KNOWN = Neighbours.fit(*(np.concatenate([around(0, n), around(1, n)]) for n in (60, 30)))


def test_marks_come_first_then_the_unseen_and_no_copy_comes_twice():
    pool, hashes = np.concatenate([around(0, 95), around(1, 95), around(2, 10)]), unlike_hashes(200)
    hashes[191] = hashes[190].T  # The same picture, turned.
    chosen = choose(KNOWN, pool, np.zeros(200, np.float32), hashes, [5], 30)
    rows = [row for row, _ in chosen]
    assert (chosen[0], len(set(rows))) == ((5, MARKED), 30)
    assert (sum(row >= 190 for row in rows), {190, 191} <= set(rows)) == (9, False)
    assert {reason for row, reason in chosen if row >= 190} == {NOVEL}
    assert min(sum(row < 95 for row in rows), sum(95 <= row < 190 for row in rows)) >= 5


def test_doubt_draws_the_choice():
    doubt = (np.arange(200) >= 100).astype(np.float32)
    pool = np.concatenate([around(0, 100), around(1, 100)])
    chosen = choose(KNOWN, pool, doubt, unlike_hashes(200), [], 30)
    usual = [row for row, reason in chosen if reason != NOVEL]
    assert sum(row >= 100 for row in usual) > 0.7 * len(usual)


def test_under_a_fixed_camera_only_true_copies_are_left_out():
    pool, hashes = around(0, 20).repeat(2, axis=0), unlike_hashes(1).repeat(40, axis=0)
    rows = [row for row, _ in choose(KNOWN, pool, np.zeros(40, np.float32), hashes, [], 30)]
    assert sorted(row // 2 for row in rows) == list(range(20))


@given(st.integers(0, 2**32))
def test_a_polygon_gives_its_mask_back(seed):
    random, (rows, columns) = np.random.default_rng(seed), np.indices((60, 80))
    (x, y), (a, b) = random.uniform(0, 60, 2), random.uniform(12, 40, 2)
    rle = encode_mask(((columns - x) / a) ** 2 + ((rows - y) / b) ** 2 < 1)
    drawn = coco_mask.merge(coco_mask.frPyObjects(polygons_of(rle), 60, 80))
    assert coco_mask.iou([drawn], [rle], [0])[0, 0] > 0.88


@given(st.integers(0, 2**32))
def test_every_piece_of_any_mask_has_three_corners(seed):
    mask = np.random.default_rng(seed).random((6, 7)) < seed % 10 / 10
    polygons = polygons_of(encode_window(mask, (2, 1), (9, 9)))
    assert (bool(polygons), all(len(one) >= 6 for one in polygons)) == (mask.any(), True)
