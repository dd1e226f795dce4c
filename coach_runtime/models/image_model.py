"""What every model of images has: one verdict for each part."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

from PIL import Image

from coach_runtime import files
from coach_runtime.errors import CoachError, InputError, require_number
from coach_runtime.images.decoding import FULL_DEPTH, Decoded, ImageSource, decode, name_of_source
from coach_runtime.models.backend import Backend, Backends
from coach_runtime.models.devices import prefetched
from coach_runtime.models.folder import ModelFolder, log
from coach_runtime.models.model import Model
from coach_runtime.verdicts.frames import measure
from coach_runtime.verdicts.operating_point import OperatingPoint, Prediction, decide, worst
from coach_runtime.verdicts.profile import Profile
from coach_runtime.verdicts.results import Part, Verdict

_BLACK = 32  # Of 255. Twelve bits that are read as sixteen stay under half of it.

Opener = Callable[[], Image.Image]
T = TypeVar("T")


class DatasetImage(Protocol):
    @property
    def path(self) -> str: ...

    def read(self) -> bytes: ...


class ImageReader:
    """Opens images by a model's own bit depth, and warns where that loses something."""

    def __init__(self, bit_depth: int | None) -> None:
        if bit_depth is not None:
            require_number("bit_depth", bit_depth, 8, FULL_DEPTH)
        self.bit_depth = bit_depth
        self._warned: set[str] = set()

    def open(self, source: ImageSource, name: str | None = None) -> Image.Image:
        """Decode the image. Raise InputError if that fails, or if it has several pages."""
        name = name or name_of_source(source)
        decoded = self._decode(source, name)
        if decoded.has_more_pages:
            raise InputError(
                f"Cannot judge {name}: it has several pages or frames. Save each as a file."
            )
        return decoded.image

    def opener(self, sample: DatasetImage) -> Opener:
        """Return a function that opens a dataset's image as training does: by its first page."""
        return lambda: self._decode(sample.read(), sample.path).image

    def warn_once(self, kind: str, message: str) -> None:
        """Log the first warning of each kind, since a line repeats itself at every part."""
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning(message)

    def _decode(self, source: ImageSource, name: str) -> Decoded:
        decoded = decode(source, name, self.bit_depth)
        peak = decoded.peak or 0
        is_black = decoded.depth > 8 and 0 < peak < _BLACK << (decoded.depth - 8)
        if is_black or peak >> decoded.depth:
            effect = "comes out almost black" if is_black else "has its highlights clipped"
            self.warn_once(
                effect,
                f"This model reads 16-bit images as having {decoded.depth} bits, so {name} "
                f"{effect}: its brightest value is {peak}. Check the camera's pixel format, or "
                "train on such images, with `bit_depth`.",
            )
        return decoded


class ImageModel(Model):
    def __init__(self, folder: ModelFolder, backends: Backends, threshold: float) -> None:
        """A part is nok from a score of `threshold` up."""
        super().__init__(folder, backends)
        self.threshold = threshold
        self.reader = self._parse(lambda fields: ImageReader(fields.get("bit_depth")))
        self.version: int | None = folder.record().get("number")
        self.sha256 = folder.manifest.identity
        path = folder.path / files.PROFILE
        self.profile = Profile.read(path) if path.exists() else None
        self.operating_point = self._parse(
            partial(OperatingPoint.parse, profile=self.profile, nok_from=threshold)
        )

    @abstractmethod
    def forward(self, image: Image.Image, backend: Backend) -> Prediction:
        """Return what the graph sees in a decoded image, without the frame's measures."""

    def predict(self, image: ImageSource) -> Prediction:
        """Return what the model sees, for `decide`. Raise InputError for an unreadable image."""
        return self._predict(self.reader.open(image), self.backend(1))

    def predict_all(self, openers: Iterable[Opener]) -> Iterator[Prediction | InputError]:
        """Yield each image's prediction or its error, in order, working on several at once."""
        backend = self.backend(self.batch_calls)

        def predict(opener: Opener) -> Prediction | InputError:
            image = _try_to_open(opener)
            return image if isinstance(image, InputError) else self._predict(image, backend)

        threads = max(self.batch_calls, 2) if self.is_light else self.batch_calls
        return prefetched(predict, openers, 2 * max(threads, 2), threads)

    def inspect(self, part: Part | ImageSource) -> Verdict:
        """Return the verdict on an image, or a part's worst view. A bad frame is `error`."""
        if not isinstance(part, Part):
            return self.inspect_decoded(_try_to_open(partial(self.reader.open, part)))
        return worst(
            replace(self.inspect(image), part_id=part.id, view=view)
            for view, image in part.views.items()
        )

    def inspect_all(self, openers: Iterable[Opener]) -> Iterator[Verdict]:
        """Yield each image's verdict, in order, working on several at once."""
        inspect = partial(self.inspect_decoded, calls=self.batch_calls)
        ahead = max(self.batch_calls, 2)
        images = prefetched(_try_to_open, openers, ahead)
        return prefetched(inspect, images, 2 * ahead, self.batch_calls)

    def inspect_decoded(self, image: Image.Image | InputError, calls: int = 1) -> Verdict:
        """Return the verdict on an image from `reader`, as one of so many `calls` at once."""
        backend = self.backend(calls)
        try:
            result = decide(self._predict(require_read(image), backend), self.operating_point)
        except CoachError as error:
            return self.error(str(error))
        return self._signed(result)

    def error(self, reason: str) -> Verdict:
        """Return this model's `error` verdict."""
        return self._signed(Verdict("error", reason))

    def warm_up(self) -> None:
        """Load the graph and run it, so that the first part is as quick as the rest."""
        for calls in {1, self.batch_calls}:
            self._predict(Image.new("RGB", self._usual_size()), self.backend(calls))

    def _predict(self, image: Image.Image, backend: Backend) -> Prediction:
        prediction = self.forward(image, backend)
        frame = measure(image, prediction.embedding)
        return replace(prediction, frame=frame, pose=self.operating_point.rules.locate(image))

    def _signed(self, result: Verdict) -> Verdict:
        origin: dict[str, Any] = {"model_version": self.version, "model_sha256": self.sha256}
        return replace(result, bit_depth=self.reader.bit_depth, **origin)

    def _usual_size(self) -> tuple[int, int]:
        return 64, 64


def require_read(result: T | InputError) -> T:
    """Return the result for an image, or raise the error that stands in its place."""
    if isinstance(result, InputError):
        raise result
    return result


def _try_to_open(opener: Opener) -> Image.Image | InputError:
    try:
        return opener()
    except InputError as error:
        return error
