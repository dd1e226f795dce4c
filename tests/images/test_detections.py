import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools import mask as coco_mask

from coach_pipeline import Detections
from coach_runtime.images.masks import decode_mask, encode_mask, mask_area


@given(arrays(np.bool_, array_shapes(min_dims=2, max_dims=2, max_side=9)), st.integers(1, 300))
def test_masks_are_encoded_as_pycocotools_does_it(small, factor):
    mask = small.repeat(factor, axis=0).repeat(factor, axis=1)
    ours, theirs = encode_mask(mask), coco_mask.encode(np.asfortranarray(mask, np.uint8))
    assert (ours["size"], ours["counts"].encode()) == (theirs["size"], theirs["counts"])
    assert (decode_mask(ours) == mask).all()
    assert mask_area(ours) == mask.sum()


@pytest.fixture
def found():
    boxes = np.array([[10, 30, 40, 60], [50, 30, 90, 60], [10, 70, 40, 90]], np.float32)
    masks = np.zeros((3, 100, 200), np.bool_)
    masks[0, 40:50, 20:30] = True
    scores, labels = np.array([0.75, 0.5, 0.25], np.float32), np.array(["pit", "dent", "pit"])
    return Detections(
        boxes, scores, labels, (1, "d", 1), (200, 100), tuple(map(encode_mask, masks))
    )


def test_detections_are_iterated_and_filtered(found):
    assert [(one.label, one.score, one.box[0]) for one in found] == [
        ("pit", 0.75, 10),
        ("dent", 0.5, 50),
        ("pit", 0.25, 10),
    ]
    assert found.filter("pit").scores.tolist() == [0.75, 0.25]
    assert found.filter(["pit", "dent"], min_confidence=0.5).category_ids == (1, "d")
    assert (found[found.boxes[:, 1] < 50].masks == found.masks[:2]).all()
    assert (found[-1], list(found[1:2])) == (list(found)[2], [found[1]])
    assert (list(nothing := found.filter("crack")), nothing.masks.shape) == ([], (0, 100, 200))


def test_detections_are_drawn_on_a_copy_of_any_size(found):
    image = Image.new("RGB", (400, 200))
    drawn = found.draw(image)
    assert all(drawn.getpixel(place) != (0, 0, 0) for place in ((50, 90), (100, 100)))
    assert (drawn.getpixel((300, 150)), image.getbbox()) == ((0, 0, 0), None)
    assert found[:0].draw(np.zeros((100, 200), np.uint8)).getbbox() is None
