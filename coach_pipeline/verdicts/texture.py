"""A description of an image, for a model whose graph gives no embedding."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_TEXTURE_SIDE, _TEXTURE_LEVELS = 128, 4
_COLOUR_WEIGHT = 4  # In grey images it never varies, so nothing else gives it a scale.


def texture(image: Image.Image) -> NDArray[np.float32]:
    """Return the colour, and the response to edges and spots at four scales."""
    small = image.resize((_TEXTURE_SIDE,) * 2, Image.Resampling.BOX)
    colours = np.asarray(small, np.float32) + 4
    grey = colours.mean(axis=2)
    grey /= grey.mean()
    values = [*_COLOUR_WEIGHT * np.log(colours.mean(axis=(0, 1)) / colours.mean())]
    for _ in range(_TEXTURE_LEVELS):
        centre, right, below = grey[1:-1, 1:-1], grey[1:-1, 2:], grey[2:, 1:-1]
        spots = 4 * centre - right - below - grey[1:-1, :-2] - grey[:-2, 1:-1]
        edges = [abs(centre - other) for other in (right, below, grey[2:, 2:], grey[2:, :-2])]
        maps = np.stack([*edges, spots.clip(min=0), -spots.clip(max=0)]).reshape(6, -1)
        squares = np.square(maps)
        moments = (
            maps.mean(axis=1),
            squares.mean(axis=1) ** 0.5,
            np.square(squares).mean(axis=1) ** 0.25,
        )
        values += [*np.log(np.concatenate(moments) + 1e-3)]
        grey = grey.reshape(len(grey) // 2, 2, -1, 2).mean(axis=(1, 3))
    return np.array(values, np.float32)
