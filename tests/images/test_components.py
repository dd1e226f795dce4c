import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask
from scipy import ndimage

from coach_runtime.images.masks import components, decode_columns, encode_mask, encode_window

masks = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12), fill=st.nothing())


@given(masks)
def test_components_are_scipys_and_encode_as_pycocotools_does(mask):
    labels, count = ndimage.label(mask, np.ones((3, 3)))
    wholes = (np.asfortranarray(labels == n, np.uint8) for n in range(1, count + 1))
    expected = [coco_mask.encode(whole)["counts"].decode() for whole in wholes]
    found = [encode_window(c.mask, (c.left, c.top), mask.shape[::-1]) for c in components(mask)]
    assert [rle["counts"] for rle in found] == expected


@given(masks, st.data())
def test_some_columns_decode_as_part_of_the_whole(mask, data):
    left, right = sorted(data.draw(st.tuples(*[st.integers(0, mask.shape[1])] * 2)))
    assert np.array_equal(decode_columns(encode_mask(mask), left, right), mask[:, left:right])
