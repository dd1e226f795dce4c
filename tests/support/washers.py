"""Synthetic washers with a notch, at any place and angle."""

import math

import numpy as np
from PIL import Image

from coach_runtime.images.locating import Pose

SIZE = 400, 300
_CENTRE = np.array([[200.0, 150]])


def pose_of(degrees, x=0, y=0):
    """Turn about the washer's centre, and then shift."""
    angle = math.radians(degrees)
    return Pose(angle, *(_CENTRE + np.array([x, y]) - Pose(angle).to_frame(_CENTRE))[0])


def washer(pose=Pose(), light=1):  # noqa: B008
    pixels = np.argwhere(np.ones(SIZE[::-1]))[:, ::-1] + 0.5
    x, y = (pose.to_reference(pixels) - _CENTRE).T
    radius = np.hypot(x, y)
    is_metal = (radius > 25) & (radius < 100) & ~((x > 84) & (abs(y) < 8))
    grey = light * np.where(is_metal, 190, 50) + np.random.default_rng(0).normal(0, 3, len(x))
    return Image.fromarray(grey.reshape(SIZE[::-1]).astype(np.uint8)).convert("RGB")
