"""Chooses one scale for all of a dataset's deep images."""

from collections.abc import Collection, Mapping
from statistics import median_low

from coach_pipeline.datasets.index.image_facts import ImageFacts
from coach_pipeline.datasets.index.tree import Tree
from coach_runtime.images.deep_images import FULL_DEPTH

_CAMERA_DEPTHS = (8, 10, 12, 14, FULL_DEPTH)
_BLACK_BITS = 4  # An image whose brightest value lacks so many bits comes out under 16 of 255.


def choose_bit_depth(
    tree: Tree, facts: Mapping[str, ImageFacts], trained: Collection[str], setting: int | None
) -> int:
    """From the setting, or what the files declare, or the training images' range. It says which."""
    if not (peaks := {file: one.peak for file, one in facts.items() if one.peak is not None}):
        return FULL_DEPTH
    own = {file: peak for file, peak in peaks.items() if file in trained} or peaks
    brightest, declared = max(own, key=own.__getitem__), max(facts[f].declared_bits for f in own)
    if setting:
        depth, source = setting, "as `bit_depth` says"
    elif declared < FULL_DEPTH:
        depth, source = declared, "as the files declare"
    else:
        depth = next(bits for bits in _CAMERA_DEPTHS if own[brightest] >> bits == 0)
        source = (
            f"since the brightest training value is {own[brightest]:,}, in this one. If the camera "
            "gives more, set `bit_depth`"
        )
    message = f"{len(peaks):,} 16-bit image(s) are read as having {depth} bits, {source}."
    tree.warn("bit-depth", brightest, message)

    lacking = [min(depth, facts[f].declared_bits) - peak.bit_length() for f, peak in own.items()]
    if median_low(lacking) >= _BLACK_BITS and depth > 8:
        is_sure = setting or declared < FULL_DEPTH
        (tree.warn if is_sure else tree.error)(
            "dark-images",
            brightest,
            f"At {depth} bits, most 16-bit images come out almost black, though this one reaches "
            f"{own[brightest]:,}. Set `bit_depth` to the camera's, such as 12 for Mono12.",
        )
    if clipped := [file for file, peak in peaks.items() if peak >> depth]:
        message = (
            f"{len(clipped):,} image(s) such as this have values past {depth} bits, which are "
            "clipped to white. Raise `bit_depth`."
        )
        tree.warn("clipped-images", clipped[0], message)
    return depth
