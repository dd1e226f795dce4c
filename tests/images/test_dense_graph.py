import numpy as np
import pytest

from coach_runtime.models.dense_graph import decode
from coach_runtime.models.detector_graph import ModelClass

CLASSES = [ModelClass(7, "crack", "crack"), ModelClass(9, "pit", "pit")]


def outputs(*rows):
    scores, boxes = zip(*rows, strict=True)
    return {"scores": np.float32(scores), "boxes": np.float32(boxes) / 100}


def test_overlapping_boxes_of_one_class_vote_and_other_classes_stay():
    given = outputs(
        ([0.6, 0], [10, 10, 50, 50]),
        ([0.4, 0], [15, 10, 55, 50]),
        ([0, 0.5], [10, 10, 50, 50]),
        ([0, 0.3], [70, 70, 90, 90]),
    )
    found = decode(given, CLASSES, [0.5, 0.4], 10, (200, 100))
    assert found.category_ids == (7, 9)
    assert found.boxes.tolist() == [
        pytest.approx([24, 10, 104, 50]),
        pytest.approx([20, 10, 100, 50]),
    ]
    assert len(decode(given, CLASSES, [0, 0], 1, (200, 100))) == 1
    assert decode(given, CLASSES, [1, 1], 10, (200, 100)).boxes.shape == (0, 4)


def crack(logit, *rows):
    prototype = np.full((1, 50, 50), -2 * logit, np.float32)
    prototype[0, 10:12, 5:45] = logit
    masks = {"coefficients": np.ones((len(rows), 1), np.float32), "prototypes": prototype}
    return outputs(*rows) | masks


def test_masks_can_give_the_boxes_and_score_their_pieces_down():
    given = crack(
        20, ([0.9, 0], [14, 5, 86, 45]), ([0.8, 0], [20, 15, 40, 30]), ([0.7, 0], [10, 19, 90, 25])
    )
    assert decode(given, CLASSES, [0.75] * 2, 10, (100, 100)).areas.tolist() == [72 * 4, 20 * 4]
    found = decode(given, CLASSES, [0.1] * 2, 10, (100, 100), boxes_from_masks=True)
    assert found.boxes.tolist() == [[10, 20, 90, 24], [18, 20, 42, 24]]
    assert found.scores.tolist() == pytest.approx([0.9, 0.8 * 0.6])
    assert found.masks[0, 21:23, 10:90].all()
    assert len(decode(given, CLASSES, [0.5] * 2, 10, (100, 100), boxes_from_masks=True)) == 1


def test_a_vague_mask_ranks_below_a_clear_one():
    given = crack(20, ([0.9, 0], [10, 15, 40, 30]), ([0.6, 0], [60, 15, 90, 30]))
    given["coefficients"][0] = 0.05
    found = decode(given, CLASSES, [0.1] * 2, 10, (100, 100))
    assert found.scores.tolist() == pytest.approx([0.6, 0.9 / (1 + np.exp(-1)) ** 2])
    assert decode(given, CLASSES, [0.1] * 2, 1, (100, 100)).to_coco() == found[:1].to_coco()
