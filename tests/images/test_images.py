import io

import numpy as np
import pytest
from PIL import Image

from coach_pipeline import InputError
from coach_runtime.images.decoding import open_image

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
GREY = np.repeat(RGB[..., :1], 3, axis=2)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def rotated(pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(Image.fromarray(np.rot90(pixels)), exif=exif)


@pytest.mark.parametrize(
    ("source", "twin"),
    [
        (RGB, RGB),
        (RGB[..., 0], GREY),
        (RGB.astype(np.uint16) * 257, RGB),
        (Image.fromarray(RGB), RGB),
        (saved(Image.fromarray(RGB[..., 0])), GREY),
        (saved(Image.fromarray(RGB).convert("RGBA")), RGB),
        (saved(Image.fromarray(RGB).quantize(256)), RGB),
        (saved(Image.fromarray(RGB).convert("CMYK"), "TIFF"), RGB),
        (saved(Image.fromarray(RGB[..., 0].astype(np.uint16) * 257)), GREY),
        (saved(Image.fromarray(RGB[..., 0].astype(np.uint16) * 257), "TIFF"), GREY),
        (saved(Image.fromarray(RGB[..., 0].astype(np.uint16) * 257), "PPM"), GREY),
        (rotated(RGB), RGB),
        (Image.open(io.BytesIO(rotated(RGB))), RGB),
    ],
    ids=lambda _: "",
)
def test_every_kind_of_image_reads_as_its_rgb_twin(source, twin):
    assert np.array_equal(open_image(source), twin)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("absent.jpg", "absent.jpg: No such file"),
        (b"", "not an image"),
        (RGB / 255, "must be uint8"),
        (RGB.transpose(2, 0, 1), r"\(3, 6, 9\)"),
        (RGB[:0], "no pixels"),
        (b"P5 20000 20000 255 ", "over 178 megapixels"),
        (None, "NoneType"),
    ],
    ids=lambda _: "",
)
def test_what_is_no_image_is_refused_with_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        open_image(source)
