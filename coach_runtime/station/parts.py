"""A part on its way through the station: its images, and then their verdicts."""

import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from PIL import Image

from coach_runtime.errors import InputError
from coach_runtime.images.decoding import DeepPixels, read_header
from coach_runtime.images.encoding import encode_losslessly
from coach_runtime.station.live_model import LoadedModel
from coach_runtime.verdicts.operating_point import worst
from coach_runtime.verdicts.results import Verdict

Answer = dict[str, Any]
_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2", "": ".bin"}


@dataclass
class IncomingImage:
    """An image file's content or a camera's frame, and where it came from."""

    part_id: str | None
    content: bytes = b""
    arrived: float = field(default_factory=time.perf_counter)
    is_by_hand: bool = False  # A person's try, which is not from the camera.
    identity: object = None  # What makes it the same part as an earlier one, if not its id.
    file: str | None = None  # In the watched folder.
    file_stamp: str | None = None
    is_in_folder: bool = False  # Whether the watched folder still has this version of the file.
    format: str = ""  # Once its header has been read.
    pixel_hash: str | None = None  # Once it is decoded, unless it may repeat a frame.
    pixels: Image.Image | DeepPixels | None = None  # A camera's, until they are encoded.

    def encode(self) -> None:
        """Give a camera's frame a file's content and format, which only the log needs."""
        if self.pixels is not None:
            self.content, self.format = encode_losslessly(self.pixels)
            self.pixels = None
        elif self.content and not self.format:
            with suppress(InputError):  # Its verdict says so.
                self.format, _ = read_header(self.content)

    @property
    def sha256(self) -> str | None:
        return hashlib.sha256(self.content).hexdigest() if self.content else None


@dataclass(frozen=True, eq=False)
class JudgedView:
    name: str  # Empty on a server of one model.
    incoming: IncomingImage
    loaded: LoadedModel
    result: Verdict
    is_decoded: bool = False
    has_failed: bool = False  # Whether the camera or the station is at fault, and not the frame.

    @cached_property
    def findings(self) -> Answer:
        """The verdict with its boxes or regions, which take a while to work out."""
        return self.result.to_dict()


@dataclass(eq=False)
class JudgedPart:
    part_id: str | None
    arrived: float = field(default_factory=time.perf_counter)
    views: list[JudgedView] = field(default_factory=list)
    job: int | None = None
    lot: str | None = None
    is_by_hand: bool = False
    fault: str | None = None  # Why it is `error`, whatever its views show.
    expected: str | None = None  # The right verdict, if it is a sample for a check.
    key: str | None = None  # For a part whose row is written more than once.
    time: str = ""
    milliseconds: float = 0
    is_logged: bool = False

    @property
    def purpose(self) -> str | None:
        """Why it was judged, unless it is a part of production."""
        return "try" if self.is_by_hand else self.expected and "sample"

    @property
    def deciding(self) -> JudgedView | None:
        """The view whose verdict is the part's. One that failed goes before a `nok`."""
        views = [view for view in self.views if view.has_failed] or self.views
        result = worst(view.result for view in views) if views else None
        return next((view for view in views if view.result is result), None)

    @property
    def result(self) -> Verdict:
        view = self.deciding
        if view and not self.fault:
            return view.result
        reason = self.fault or "It has no image."
        return view.loaded.model.error(reason) if view else Verdict("error", reason)

    def stamp(self) -> None:
        """Note that its verdict is given now."""
        self.time = now()
        self.milliseconds = round(1000 * (time.perf_counter() - self.arrived), 2)

    def brief(self) -> Answer:
        """Return the verdict alone, which takes no time."""
        view = self.deciding
        about = {"part_id": self.part_id, "time": self.time, "milliseconds": self.milliseconds}
        if self.job is not None:
            about |= {"job": self.job, "lot": self.lot, "view": view.name if view else None}
        return Verdict.to_dict(self.result) | about

    def answer(self) -> Answer:
        """Return the verdict with all that was found, in each view."""
        view = self.deciding
        found = view.findings if view and not self.fault else {}
        answer = found | self.brief() | {"image_sha256": view.incoming.sha256 if view else None}
        if self.job is not None:
            answer["views"] = {
                one.name: one.findings | {"image_sha256": one.incoming.sha256} for one in self.views
            }
        return answer


def suffix_of(format_: str) -> str:
    """Return a file's suffix for one of Pillow's formats."""
    return _SUFFIXES.get(format_, f".{format_.lower()}")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
