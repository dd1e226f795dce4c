"""What a mask's pixels mean: its background, its classes, soft edges and rims.

A pixel's value is its grey level, or its colour with the bit COLOUR set.
"""

import io
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from coach_runtime.images.masks import components

Values = NDArray[np.int32]
Pixels = NDArray[np.bool_]

COLOUR = 1 << 24
WHITE = 255
_FORMATS = ("PNG", "BMP", "TIFF", "JPEG", "GIF", "PPM", "WEBP")
_VOID = (WHITE, COLOUR | 0xE0E0C0)  # As a grey level, and in Pascal VOC's palette.
_RIM_WIDTH = 6
_NOISE = 32  # Values that differ by less are one to JPEG, and to ringing after a resize.
_MAX_SHADES = 12  # In a mask with hard edges, unless it numbers its classes or objects.
_BRIGHT = 200
_EDGE_WIDTH = 3
_GLANCE_SIDE = 256


class Mask(NamedTuple):
    values: Values
    is_lossy: bool


class Regions(NamedTuple):
    where: dict[int, Pixels]  # By value.
    solid: Collection[int] = ()  # The values that cover an area, and not only lines.
    is_soft: bool = False
    has_rims: bool = False


class NotAMask(ValueError):
    pass


def decode_mask_file(content: bytes) -> Mask:
    """Raise NotAMask, with the cause, if it is no image."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as opened:
            is_lossy = opened.format in ("JPEG", "MPO") or b"VP8 " in content[12:16]
            image = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "it is no PNG, BMP, TIFF or JPEG" if "identify" in str(error) else error
        raise NotAMask(f"This mask cannot be read: {reason}. Restore it.") from None
    if image.mode == "F":  # From 0 to 1, or from 0 to 255.
        shares = np.nan_to_num(np.asarray(image))
        return Mask((shares * (WHITE if shares.max() <= 1 else 1)).round().astype(np.int32), False)
    if image.mode.startswith("I") or (image.mode == "L" and not image.has_transparency_data):
        return Mask(np.asarray(image, np.int32), is_lossy)
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), -1, 0)
    values = red.astype(np.int32)
    is_grey = (red == green) & (green == blue)
    if not is_grey.all():
        colours = COLOUR | values << 16 | green.astype(np.int32) << 8 | blue
        values = np.where(is_grey, values, colours)
    if alpha.all():
        return Mask(values, is_lossy)
    visible = np.where(alpha, values, 0)
    return Mask(visible if visible.any() else alpha.astype(np.int32), is_lossy)


def border_value(values: Values) -> tuple[int, float]:
    """Return the commonest value along the border, and its share of it."""
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    found, counts = np.unique(border, return_counts=True)
    return int(found[counts.argmax()]), counts.max() / len(border)


def contrast(values: Values, background: int) -> Values:
    """Return how far each pixel is from the background, in the channel where they differ most."""
    if max(background, values.max(initial=0)) < COLOUR:
        return abs(values - background)
    own, other = _channels(values), _channels(np.array(background))
    return np.maximum.reduce([abs(a - b) for a, b in zip(own, other, strict=True)])  # type: ignore[no-any-return]


def is_flat(values: Values) -> bool:
    """Tell whether most pixels equal a neighbour, as no camera's do."""
    step = max(max(values.shape) // _GLANCE_SIDE, 1)
    rows, columns = values[::step], values[:, ::step]
    same = (rows[:, 1:] == rows[:, :-1]).sum() / rows.size
    return bool(max(same, (columns[1:] == columns[:-1]).sum() / columns.size) >= 0.5)


def is_drawn(mask: Mask) -> bool:
    """Tell whether it is surely a mask: a few values, or one on plain black or white."""
    values = mask.values
    if not is_flat(values):
        return False
    background, _ = border_value(values)
    if not mask.is_lossy and len(np.unique(values[values != background])) <= _MAX_SHADES:
        return True
    marks = contrast(values, background)
    peak = marks.max()
    is_two_toned = (marks > 0.75 * peak).sum() >= 0.4 * (marks > 0.25 * peak).sum()
    return background in (0, WHITE) and (not peak or (peak >= 2 * _NOISE and is_two_toned))


def is_same_picture(one: Values, other: Values) -> bool:
    """Tell whether two files differ by no more than compression does."""
    if one.shape != other.shape:
        return False
    step = max(max(one.shape) // _GLANCE_SIDE, 1)
    first, second = (np.mean(_channels(x[::step, ::step]), axis=0) for x in (one, other))
    return bool(abs(first - second).mean() <= max(first.std() / 2, 2))


def find_regions(mask: Mask, background: int, named: Collection[int] = ()) -> Regions:
    """Return where each class lies, or raise NotAMask. `named` values are classes for sure."""
    values = mask.values
    edge, share = border_value(values)
    is_other = share == 1 and edge not in named and contrast(np.array(edge), background) > _BRIGHT
    if is_other and not mask.is_lossy and (values == background).any():  # Inverted, among others.
        return Regions({edge: contrast(values, edge) > contrast(values, background)})
    window = _window_around(values != background)
    is_blank = mask.is_lossy and not np.ptp(values) and contrast(values, background).max() < _NOISE
    if not window or is_blank:
        return Regions({})
    part = values[window]
    found = _cut_lossy(part, background) if mask.is_lossy else _divide(part, background, named)
    if found.is_soft and len(np.unique(part)) > _MAX_SHADES and not is_flat(values):
        raise NotAMask(
            f"It has {len(np.unique(part)):,} colours, so it is no mask. Give each class one "
            "colour on black, or move it away from the image of the same name."
        )
    for value, where in found.where.items():
        found.where[value] = np.zeros(values.shape, np.bool_)
        found.where[value][window] = where
    return found


def _divide(values: Values, background: int, named: Collection[int]) -> Regions:
    marked = values != background
    levels, counts = np.unique(values[marked], return_counts=True)
    core = marked & _is_solid(values)
    cores = np.bincount(levels.searchsorted(values[core]), minlength=len(levels))
    solid = levels[cores >= counts / 2].tolist()
    if len(levels) == 1:
        return Regions({int(levels[0]): marked}, solid)
    marks = contrast(values, background)
    for void in {*_VOID} & {*levels.tolist()} - {*named}:
        sure = marked & (values != void) & ((marks < _NOISE) | np.isin(values, solid))
        if (rims := _rims(values == void, sure, ~marked)).any():
            rest = _divide(np.where(rims, background, values), background, named)
            return rest._replace(has_rims=True)
    shades = marked & ~np.isin(values, [*solid, *named])
    if _are_edges(shades, values, marks, len(levels)):
        return _harden(values, marks, core, background, [*solid, *{*named} & {*levels.tolist()}])
    return Regions({level: values == level for level in levels.tolist()}, solid)


def _are_edges(shades: Pixels, values: Values, marks: Values, level_count: int) -> bool:
    """Tell whether those pixels are the soft edges of objects, and not thin classes."""
    if marks.max() < 2 * _NOISE or not shades.any():
        return False
    if level_count > _MAX_SHADES and marks.max() > _BRIGHT and len(np.unique(values[shades])) > 6:
        return True
    highest = _around(np.where(marks > 0, values, -1), 1)
    lowest = _around(np.where(marks > 0, values, 2 * COLOUR), 1, np.minimum)
    is_fading = _around(marks, 1) > marks
    return bool((highest != lowest)[shades].mean() >= 0.5 and is_fading[shades].any())


def _harden(
    values: Values, marks: Values, core: Pixels, background: int, solid: list[int]
) -> Regions:
    """Give each pixel of a soft edge to the class beside it, if it is over half as strong."""
    strengths = dict(
        zip(solid, contrast(np.array(solid, np.int32), background).tolist(), strict=True)
    )
    peak = int(marks.max())
    if peak > max(strengths.values(), default=0) + _NOISE:  # An object too thin to be solid.
        strengths[int(values.flat[marks.argmax()])] = peak
    classes: list[int] = []
    for value in sorted(strengths, key=strengths.__getitem__, reverse=True):
        if all(contrast(np.array(value), one) >= _NOISE for one in (background, *classes)):
            classes.append(value)
    if len(classes) == 1:
        is_white = not background and _BRIGHT < classes[0] < WHITE
        value = WHITE if is_white else classes[0]
        return Regions({value: marks > peak / 2}, [value] * bool(solid), is_soft=True)
    powers = np.array([strengths[value] for value in classes])
    by_strength = abs(_around(marks, _EDGE_WIDTH)[..., None] - powers).argmin(axis=-1)
    own = np.full(values.shape, -1)
    for index, value in enumerate(classes):
        own[core & (values == value)] = index
    beside = np.where(own >= 0, own, _around(own, _EDGE_WIDTH))
    chosen = np.where(beside >= 0, beside, by_strength)
    is_kept = marks > powers[chosen] / 2
    where = {value: is_kept & (chosen == index) for index, value in enumerate(classes)}
    return Regions(where, solid, is_soft=True)


def _cut_lossy(values: Values, background: int) -> Regions:
    marks = contrast(values, background)
    peak = marks.max()
    highest, lowest = _around(marks, 2), _around(marks, 2, np.minimum)
    is_another_class = (highest - lowest < _NOISE / 2) & (lowest > _NOISE) & (highest < 0.7 * peak)
    if peak < _NOISE or is_another_class.any():
        raise NotAMask(
            "This mask is a JPEG, and that lossy format has mixed up the values that number its "
            "classes. Export the masks again, as PNG."
        )
    return Regions({WHITE: marks > peak / 2}, [WHITE], is_soft=True)


def _rims(void: Pixels, objects: Pixels, background: Pixels) -> Pixels:
    """Return the void regions that only surround objects, as Pascal VOC's do."""
    at_void = objects & _around(void, 1)
    at_background = objects & _around(background, 1)
    enclosed = np.zeros_like(objects)
    for window, where in _windows(objects):
        if at_void[window][where].sum() > 2 * at_background[window][where].sum():
            enclosed[window] |= where
    near = _around(enclosed, _RIM_WIDTH)
    rims = np.zeros_like(void)
    for window, where in _windows(void):
        is_outside = _around(background, 1)[window][where].any()
        if is_outside and near[window][where].mean() >= 0.5:
            rims[window] |= where
    return rims


def _windows(where: Pixels) -> list[tuple[tuple[slice, slice], Pixels]]:
    return [
        (np.s_[top : top + len(mask), left : left + mask.shape[1]], mask)
        for left, top, mask in components(where)
    ]


def _window_around(marked: Pixels) -> tuple[slice, slice] | None:
    rows, columns = (np.flatnonzero(marked.any(axis=axis)) for axis in (1, 0))
    if not len(rows):
        return None
    return np.s_[max(rows[0] - 1, 0) : rows[-1] + 2, max(columns[0] - 1, 0) : columns[-1] + 2]


def _is_solid(values: Values) -> Pixels:
    """Flag the pixels that are part of a square of three by three of one value."""
    return _around(_around(values, 1) == _around(values, 1, np.minimum), 1)


def _around(
    values: NDArray[Any], reach: int, pick: Callable[..., Any] = np.maximum
) -> NDArray[Any]:
    """Return the highest value, or what `pick` gives, within so many pixels of each."""
    result = values.copy()
    for view in (result, result.T):
        for _ in range(reach):
            view[1:] = pick(view[1:], view[:-1])
            view[:-1] = pick(view[:-1], view[1:])
    return result


def _channels(values: Values) -> list[Values]:
    return [np.where(values >= COLOUR, values >> shift & 255, values) for shift in (16, 8, 0)]
