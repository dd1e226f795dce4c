import numpy as np
import pytest
from PIL import Image

from coach_runtime.verdicts.results import AnomalyVerdict


@pytest.mark.parametrize("surface", [0.2, 0.65])
def test_only_the_defect_is_tinted_however_near_the_surface_is_to_the_threshold(surface):
    patch_map = np.full((8, 8), surface, np.float32)
    patch_map[1:3, 1:3] = 0.75
    verdict = AnomalyVerdict(
        "nok", "", 0.75, threshold=0.7, image_size_wh=(64, 64), patch_map=patch_map
    )
    drawn = verdict.draw(Image.new("RGB", (64, 64), "grey"))
    assert (drawn.getpixel((16, 16))[0] > 150, drawn.getpixel((50, 50))) == (True, (128,) * 3)
