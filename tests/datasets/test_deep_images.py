import json
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image

from coach_pipeline import ImageDataset, load_model
from coach_pipeline.tasks.detection.task import DETECTION
from coach_pipeline.tasks.inputs import read_frames
from coach_pipeline.tasks.labelled_dataset import check
from coach_runtime.errors import InputError
from coach_runtime.images.decoding import open_image
from tests.stored import RELEASE, unpack
from tests.support.helpers import coach, edit_manifest


def grey(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (24, 32))
    return pixels // 5 if seed == 1 else pixels  # One frame is darker than the others.


def png(values, path):
    if values.ndim == 2:
        Image.fromarray(values.astype(np.uint16)).save(path.with_suffix(".png"))
        return
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    chunks = (
        struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one))
        for one in (header, b"IDAT" + zlib.compress(rows), b"IEND")
    )
    path.with_suffix(".png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def tiff(values, path):
    """Grey in 12 bits, or colour in 16."""
    (height, width), is_grey = values.shape[:2], values.ndim == 2
    bits = np.unpackbits(values.astype(">u2").view(np.uint8)).reshape(-1, 16)
    pixels = np.packbits(bits[:, 4:]).tobytes() if is_grey else values.astype("<u2").tobytes()
    tags = {256: width, 257: height, 258: 12 if is_grey else 16, 262: 2 - is_grey, 273: 8}
    tags |= {277: 1 if is_grey else 3, 279: len(pixels)}
    table = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + len(pixels))
    path.with_suffix(".tif").write_bytes(start + pixels + struct.pack("<H", 7) + table + bytes(4))


def write(root, save, shift, is_colour=False):
    for seed in range(5):
        (folder := root / ("train" if seed < 3 else "valid")).mkdir(parents=True, exist_ok=True)
        values = grey(seed) << shift
        save(np.dstack([values] * 3) if is_colour else values, folder / str(seed))
        (folder / f"{seed}.txt").write_text("0 .5 .5 .5 .5")
    (root / "classes.txt").write_text("pit")
    return root


@pytest.mark.parametrize(
    ("save", "shift", "is_colour", "source"),
    [
        *((png, shift, False, "brightest training") for shift in (0, 2, 4, 6, 8)),
        (png, 4, True, "brightest training"),
        (tiff, 2, True, "brightest training"),
        (tiff, 4, False, "files declare"),
    ],
)
def test_one_scale_gives_the_8_bit_twin(tmp_path, save, shift, is_colour, source):
    dataset = ImageDataset.validate(write(tmp_path / "data", save, shift, is_colour))
    splits = dataset.labels.splits
    for seed, sample in enumerate([*splits["train"].samples, *splits["valid"].samples]):
        assert np.array_equal(sample.open().convert("L"), grey(seed))
    assert DETECTION.describe_data(splits)["bit_depth"] == 8 + shift
    (said,) = (p.message for p in dataset.problems if p.code == "bit-depth")
    assert (f"{8 + shift} bits" in said, source in said) == (True, True)


def test_a_hot_pixel_stops_the_check_until_the_depth_is_set(tmp_path):
    root = write(tmp_path / "data", png, 4)
    (values := grey(0) << 4)[0, 0] = 0xFFFF
    png(values, root / "train/0")
    (error,) = (p for p in check(root)["problems"] if p["severity"] == "error")
    assert (error["file"].endswith("0.png"), "`bit_depth`" in error["message"]) == (True, True)
    twelve, fourteen = (ImageDataset.validate(root, bit_depth=bits) for bits in (12, 14))
    assert "clipped-images" in twelve.problems.counts
    assert twelve.labels.splits["train"].samples[0].open().getpixel((0, 0)) == (255,) * 3
    assert twelve.fingerprint != fourteen.fingerprint


def test_a_model_reads_by_its_own_depth_and_an_older_one_warns(home, tmp_path, caplog):
    stored = unpack(RELEASE, home)
    twin = np.asarray(open_image(min(stored.datasets.glob("parts/valid/*.jpg"))).convert("L"))
    deep, folder = twin.astype(np.uint16) << 4, stored.all_runs("parts")[0].folder
    older = load_model(folder)
    assert older.infer(deep).to_coco() == older.infer(twin >> 4).to_coco()
    assert "almost black" in caplog.text

    edit_manifest(folder, bit_depth=12)
    model, expected = load_model(folder), older.inspect(twin).to_dict()["detections"]
    assert model.infer(deep).to_coco() == model.infer(twin).to_coco()
    assert model.infer(deep).draw(deep) == model.infer(twin).draw(twin)
    png(deep, tmp_path / "deep")
    done = coach("predict", folder, tmp_path / "deep.png", "--format=verdicts")
    assert json.loads(done.stdout)["detections"] == expected != []


@pytest.mark.parametrize("maximum", [4095, 65535])
@pytest.mark.parametrize("magic", ["P2", "P3", "P5", "P6"])
def test_a_deep_pgm_or_ppm_has_the_greys_of_a_png(tmp_path, magic, maximum):
    values = np.random.default_rng(0).integers(0, 4096, (24, 32, 3))
    values = values if magic in ("P3", "P6") else values[..., 0]
    as_text = " ".join(map(str, values.flat)).encode() + b"\n"
    pixels = as_text if magic in ("P2", "P3") else values.astype(">u2").tobytes()
    content = f"{magic} 32 24 {maximum}\n".encode() + pixels
    png(values, tmp_path / "a")
    expected = open_image(tmp_path / "a.png", bit_depth=12)
    for bit_depth in (12, 16, None) if maximum == 4095 else (12,):
        assert np.array_equal(open_image(content, bit_depth=bit_depth), expected)
    with pytest.raises(InputError, match="Cannot read"):
        open_image(content[:-99])


@pytest.mark.parametrize(("pixels", "bit_depth"), [("gray16le", 12), ("gray12le", None)])
def test_a_deep_video_has_the_greys_of_a_png(tmp_path, pixels, bit_depth):
    values = np.random.default_rng(0).integers(0, 4096, (24, 32)).astype("<u2")
    with av.open(tmp_path / "a.mkv", "w") as video:
        stream = video.add_stream("ffv1", 10, width=32, height=24, pix_fmt=pixels)
        frame = av.VideoFrame(32, 24, pixels)
        frame.planes[0].update(values.tobytes())
        video.mux([*stream.encode(frame), *stream.encode()])
    ((picture, _),) = read_frames(tmp_path / "a.mkv")
    assert np.array_equal(
        open_image(picture, bit_depth=bit_depth), open_image(values, bit_depth=12)
    )
