"""The images and videos that `coach predict` was given."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from coach_pipeline.contract.events import Progress
from coach_pipeline.datasets.index.listing import find_images
from coach_pipeline.outputs import check_output_folder
from coach_pipeline.tasks import drawings, videos
from coach_pipeline.tasks.base import PredictRequest
from coach_runtime.errors import InputError
from coach_runtime.images.decoding import open_image
from coach_runtime.models.image_model import ImageReader

Result = TypeVar("Result")


@dataclass(frozen=True)
class Input:
    """An image file, or one frame of a video."""

    path: Path
    name: str  # Below the folder that holds them all.
    source: Path | Image.Image | InputError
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
        for path in filter(videos.is_video, paths):
            videos.require_decoder(path)
        if request.draw:
            check_output_folder(request.draw, request.paths, paths)
            for name in self._names.values():
                drawings.require_own_drawing(drawings.drawing_path(request.draw, name))

    def with_results(
        self, work: Callable[[Iterable[Input]], Iterator[Result]]
    ) -> Iterator[tuple[Input, Result]]:
        """`work` gives one result for each, in order."""
        # Not itertools.tee, which keeps dozens of frames.
        waiting, numbers = deque[Input](), {path: n for n, path in enumerate(self._names, 1)}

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
        """If drawings were asked for."""
        if folder := self._request.draw:
            drawings.require_own_drawing(path := drawings.drawing_path(folder, one.name))
            assert not isinstance(one.source, InputError)
            drawings.write_drawing(open_image(one.source, bit_depth=bit_depth), draw, path)

    def _all(self) -> Iterator[Input]:
        for path, name in self._names.items():
            if not videos.is_video(path):
                yield Input(path, name, path)
                continue
            try:
                for number, (image, seconds) in enumerate(videos.read_frames(path)):
                    position = {"frame": number, "seconds": seconds}
                    yield Input(path, f"{name}#{number:06}", image, position)
            except InputError as error:
                yield Input(path, name, error)
