"""Small synthetic pictures, each unlike every other."""

import zlib

import numpy as np
from PIL import Image


def save_noise(path, size=(48, 32)):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32("/".join(path.parts[-4:]).encode()))
    coarse = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
    coarse.resize(size, Image.Resampling.BICUBIC).save(path)
    return path


def save_mask(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


def write_folders(root, counts):
    for folder, count in counts.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            save_noise(root / folder / f"{number}.png")
    return root
