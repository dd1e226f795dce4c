"""Notices a frame that comes again for another part, as from a frozen camera."""

import hashlib
import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterable

from PIL import Image

REMEMBERED = 1000  # Frames. Far more than a camera has buffers.
_SAMPLE_SIZE = (32, 32)


def hash_pixels(image: Image.Image) -> str:
    """A hash of every pixel, and of none of the file's metadata."""
    # SHA-256 of them all would take eight times as long. The sample adds to the CRC's 32 bits.
    checksum = zlib.crc32(image.tobytes())
    sample = image.resize(_SAMPLE_SIZE, Image.Resampling.NEAREST).tobytes()
    return f"{checksum:08x}{hashlib.sha256(sample).hexdigest()[:16]}"


class RecentFrames:
    """The latest distinct frames, each with the part that first showed it."""

    def __init__(self, earlier: Iterable[tuple[str, object]]) -> None:
        self._owners, self._lock = OrderedDict[str, object](), threading.Lock()
        for pixel_hash, part in earlier:
            self.is_repeat(pixel_hash, part)

    def is_repeat(self, pixel_hash: str, part: object) -> bool:
        """Remember the frame, and return whether another part showed it first."""
        with self._lock:
            owner = self._owners.setdefault(pixel_hash, part)
            self._owners.move_to_end(pixel_hash)
            if len(self._owners) > REMEMBERED:
                self._owners.popitem(last=False)
        return owner != part
