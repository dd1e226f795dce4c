"""What every model of images has: one verdict for each part."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import CoachError, InputError
from coach_pipeline.runtime.image_reader import ImageReader
from coach_pipeline.runtime.model import Model
from coach_pipeline.runtime.prefetch import prefetched
from coach_pipeline.runtime.session import OnnxSession, Sessions
from coach_pipeline.verdicts.frames import Floats, measure
from coach_pipeline.verdicts.inspections import FailedInspection, Inspection
from coach_pipeline.verdicts.operating_point import OperatingPoint, decide
from coach_pipeline.verdicts.predictions import Prediction
from coach_pipeline.verdicts.profile import Profile
from coach_pipeline.vision.images import ImageSource

Opener = Callable[[], Image.Image]


class ImageModel(Model):
    def __init__(self, sessions: Sessions, threshold: float) -> None:
        """A part is nok from a score of `threshold` up."""
        super().__init__(sessions)
        folder = sessions.folder
        self._threshold, self._reader = threshold, ImageReader(folder)
        self._version, self._sha256 = folder.record().get("number"), folder.manifest.identity
        path = folder.path / files.PROFILE
        self._profile = Profile.read(path) if path.exists() else None
        self.operating_point = folder.manifest.parse(
            folder.path, lambda fields: OperatingPoint.parse(fields, self._profile, threshold)
        )

    def inspect(self, image: ImageSource) -> Inspection:
        """From a path, a file's bytes, a Pillow image or an RGB array. A bad one gives `error`."""
        return self._inspect(self.sessions.get(1), partial(self._reader.open, image))

    @abstractmethod
    def _run_on(self, session: OnnxSession, image: Image.Image) -> tuple[Prediction, Floats | None]:
        """Return what the graph sees in the image, and its embedding if it gives one."""

    def _predict(self, session: OnnxSession, image: Image.Image) -> Prediction:
        prediction, embedding = self._run_on(session, image)
        return replace(prediction, frame=measure(image, embedding))

    def _warm_up(self) -> None:
        for calls in {1, self.sessions.batch_calls}:
            self._predict(self.sessions.get(calls), Image.new("RGB", self._usual_size()))

    def _usual_size(self) -> tuple[int, int]:
        return 64, 64

    def _inspect(self, session: OnnxSession, opener: Opener) -> Inspection:
        return self._conclude(session, self._read(opener))

    def _inspect_all(self, openers: Iterable[Opener]) -> Iterator[Inspection]:
        """Several at once, in order."""
        session = self.sessions.get(self.sessions.batch_calls)
        images = prefetched(self._read, openers, 2)
        return prefetched(partial(self._conclude, session), images, 4, session.calls)

    def _failed(self, cause: str) -> Inspection:
        return FailedInspection(cause, model_version=self._version, model_sha256=self._sha256)

    def _read(self, opener: Opener) -> Image.Image | str:
        """The image, or else what is wrong with it."""
        try:
            return opener()
        except InputError as error:
            return str(error)

    def _conclude(self, session: OnnxSession, image: Image.Image | str) -> Inspection:
        if isinstance(image, str):
            return self._failed(image)
        try:
            result = decide(self._predict(session, image), self.operating_point)
        except CoachError as error:
            return self._failed(str(error))
        origin: dict[str, Any] = {"model_version": self._version, "model_sha256": self._sha256}
        return replace(result, _bit_depth=self._reader.bit_depth, **origin)
