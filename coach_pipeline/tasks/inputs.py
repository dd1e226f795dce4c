"""The images and videos that `coach predict` was given."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from coach_pipeline.contract.events import Progress
from coach_pipeline.datasets.index.listing import VIDEO_SUFFIXES, find_images
from coach_pipeline.outputs import check_output_folder
from coach_pipeline.reporting import pictures
from coach_pipeline.tasks.base import PredictRequest
from coach_runtime.errors import InputError, SetupError
from coach_runtime.images.decoding import open_image
from coach_runtime.images.encoding import Picture, picture_of
from coach_runtime.models.folder import log
from coach_runtime.models.image_model import ImageReader

# No playlist, which could name other files or hosts.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegts,asf"
Result = TypeVar("Result")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def require_decoder(path: Path) -> None:
    try:
        import av  # noqa: F401
    except ImportError as error:
        raise SetupError(
            f"Reading {path} needs PyAV. Install coach with its `video` extra, or: pip install av"
        ) from error


def read_frames(path: Path) -> Iterator[tuple[Picture, float | None]]:
    """Yield upright frames with their times in seconds. Raise InputError on reaching damage."""
    import av

    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", options={"format_whitelist": _CONTAINERS}) as video,
        ):
            if not video.streams.video:
                raise ValueError("it has no video")
            stream = video.streams.video[0]
            packets = 0
            frames = 0
            seconds = None
            for packet in video.demux(stream):
                packets += packet.size > 0
                for frame in packet.decode():
                    frames += 1
                    seconds = frame.time
                    yield picture_of(frame), seconds
            # An AVI counts the frames that its recorder dropped, so only the time tells a cut one.
            start = (stream.start_time or 0) * (stream.time_base or 0)
            reached = ((seconds or 0) - start) * (stream.average_rate or 0) + 1
            if not frames or max(packets, round(reached)) < stream.frames:
                raise ValueError(f"it ends early, after {frames} frames")
            if dropped := max(stream.frames - packets, 0):
                log.warning("%s lacks %d frame(s), which its recorder dropped.", path, dropped)
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}. Replace it or leave it out.") from error


@dataclass(frozen=True)
class Input:
    """An image file, or one frame of a video."""

    path: Path
    name: str  # Below the folder that holds them all.
    source: Path | Picture | InputError
    position: dict[str, Any] = field(default_factory=dict)  # In its video.

    def open(self, reader: ImageReader) -> Image.Image:
        if isinstance(self.source, InputError):
            raise self.source
        return reader.open(self.source)


class Inputs:
    def __init__(self, request: PredictRequest, root: Path | None = None) -> None:
        paths = [Path(os.path.abspath(path)) for path in find_images(request.paths)]  # noqa: PTH100
        top = os.path.abspath(root or os.path.commonpath([path.parent for path in paths]))  # noqa: PTH100
        self._names = {path: path.relative_to(top).as_posix() for path in paths}
        self._request = request
        for path in filter(is_video, paths):
            require_decoder(path)
        if request.draw:
            check_output_folder(request.draw, request.paths, paths)
            for name in self._names.values():
                pictures.require_own_drawing(pictures.drawing_path(request.draw, name))

    def with_results(
        self, work: Callable[[Iterable[Input]], Iterator[Result]]
    ) -> Iterator[tuple[Input, Result]]:
        """Yield each input with its result. `work` gives one result for each, in order."""
        # Not itertools.tee, which keeps dozens of frames.
        waiting = deque[Input]()
        numbers = {path: n for n, path in enumerate(self._names, 1)}

        def noted() -> Iterator[Input]:
            for one in self._all():
                waiting.append(one)
                yield one

        for result in work(noted()):
            one = waiting.popleft()
            self._request.emit(
                Progress(task="Predicting", done=numbers[one.path], total=len(numbers))
            )
            yield one, result

    def draw(
        self, one: Input, draw: Callable[[Image.Image], Image.Image], bit_depth: int | None
    ) -> None:
        """Save the input with what was found, if drawings were asked for."""
        if folder := self._request.draw:
            path = pictures.drawing_path(folder, one.name)
            pictures.require_own_drawing(path)
            assert not isinstance(one.source, InputError)
            pictures.write_drawing(open_image(one.source, bit_depth=bit_depth), draw, path)

    def _all(self) -> Iterator[Input]:
        for path, name in self._names.items():
            if not is_video(path):
                yield Input(path, name, path)
                continue
            try:
                for number, (image, seconds) in enumerate(read_frames(path)):
                    position = {"frame": number, "seconds": seconds}
                    yield Input(path, f"{name}#{number:06}", image, position)
            except InputError as error:
                yield Input(path, name, error)
