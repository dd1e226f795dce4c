"""A synthetic belt, and a camera above it: python -m benchmarks.belt FILE VIEW RTSP_ADDRESS

FILE holds the number of the part that is in view. Each frame shows that number as a barcode.
"""

import hashlib
import json
import mmap
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

from benchmarks.peers import Peer

WIDTH, HEIGHT, FRAME_RATE = 160, 96, 50
SPOTS = {"dark": 30, "bright": 235}  # Each kind's grey.
VIEWS = ("top", "side")
_BITS, _BAR = 20, 8
_RADIUS = 10


class Belt:
    """Shared between processes."""

    def __init__(self, file: Path) -> None:
        self.file = file
        if not file.exists():
            file.write_bytes(bytes(4))
        with file.open("r+b") as opened:
            self._memory = mmap.mmap(opened.fileno(), 4)

    @property
    def number(self) -> int:
        return int.from_bytes(self._memory[:4])

    def bring(self, number: int) -> None:
        self._memory[:4] = number.to_bytes(4)

    def camera(self, view: str, port: int) -> Peer:
        address = f"rtsp://127.0.0.1:{port}/{view}"
        return Peer([sys.executable, "-m", "benchmarks.belt", self.file, view, address])


def spot_on(number: int, view: str) -> str | None:
    """Return the kind of spot that a part has in that view. Half have none."""
    return (*SPOTS, None, None)[_hash(number, view) % 4]


def frame_of(number: int, view: str, rng: np.random.Generator) -> Image.Image:
    pixels = 130 + rng.normal(0, 5, (HEIGHT, WIDTH))
    bits = number >> np.arange(_BITS) & 1
    pixels[:_BAR] += np.repeat(np.where(bits, 30, -30), WIDTH // _BITS)
    image = Image.fromarray(pixels.astype(np.uint8))
    if kind := spot_on(number, view):
        ImageDraw.Draw(image).circle(_centre(number, view), _RADIUS, SPOTS[kind])
    return image


def number_in(image: Image.Image) -> int:
    bars = np.asarray(image.convert("L"))[:_BAR].reshape(_BAR, _BITS, -1).mean(axis=(0, 2))
    return int((bars > 130) @ (1 << np.arange(_BITS)))


def write_dataset(folder: Path, kind: str) -> None:
    """Write frames in which that kind of spot is labelled, and the other is no defect."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 200), ("valid", 80)):
        (folder / split).mkdir(parents=True)
        images, annotations = [], []
        for number in rng.choice(1 << 15, count, replace=False).tolist():
            frame_of(number, "top", rng).save(folder / split / f"{number}.png")
            images.append({"id": number, "file_name": f"{number}.png"})
            x, y = _centre(number, "top")
            if spot_on(number, "top") == kind:
                box = [x - _RADIUS, y - _RADIUS, 2 * _RADIUS, 2 * _RADIUS]
                annotations.append({"image_id": number, "category_id": 1, "bbox": box})
        coco = {"images": images, "annotations": annotations}
        text = json.dumps(coco | {"categories": [{"id": 1, "name": kind}]})
        (folder / split / "_annotations.coco.json").write_text(text)


def _centre(number: int, view: str) -> tuple[int, int]:
    place = _hash(number, view) >> 8
    return 20 + place % (WIDTH - 40), 28 + (place >> 10) % (HEIGHT - 48)


def _hash(number: int, view: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{number} {view}".encode()).digest()[:4])


def _exposures(belt: Belt, view: str) -> Iterator[av.VideoFrame]:
    """Yield frames in real time, each stamped with when it was taken."""
    rng = np.random.default_rng()
    began = time.perf_counter()
    while True:
        time.sleep(1 / FRAME_RATE - time.perf_counter() % (1 / FRAME_RATE))
        taken = time.perf_counter() - began
        frame = av.VideoFrame.from_image(frame_of(belt.number, view, rng))
        frame.pts, frame.time_base = round(90_000 * taken), Fraction(1, 90_000)
        yield frame


def stream(belt: Belt, view: str, address: str) -> None:
    """Publish H.264 without loss, so that the frames are those that the models were trained on."""
    options = {"preset": "ultrafast", "tune": "zerolatency", "qp": "0", "g": "10", "threads": "1"}
    with av.open(address, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as output:
        video = output.add_stream("libx264", FRAME_RATE, options, width=WIDTH, height=HEIGHT)
        video.codec_context.time_base = Fraction(1, 90_000)
        for frame in _exposures(belt, view):
            output.mux(video.encode(frame))


if __name__ == "__main__":
    while True:
        with suppress(av.FFmpegError):  # As a camera does, it outlasts its server.
            stream(Belt(Path(sys.argv[1])), *sys.argv[2:4])
        time.sleep(0.2)
