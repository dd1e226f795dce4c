"""Exported models that give one verdict for each image: `anomaly` and `classifier`."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from PIL import Image

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import DamagedFile, InputError
from coach_pipeline.runtime.devices import usable_cores
from coach_pipeline.runtime.model import Model
from coach_pipeline.runtime.prefetch import prefetched
from coach_pipeline.runtime.session import OnnxSession, Sessions
from coach_pipeline.vision.images import ImageSource, open_image
from coach_pipeline.vision.inspections import AnomalyResult, Classification, Inspection
from coach_pipeline.vision.patch_grid import InspectorDescription

_MAX_CALLS = 4
Result = TypeVar("Result", bound=Inspection)
Opener = Callable[[], Image.Image]


class Inspector(Model, Generic[Result]):
    def __init__(self, sessions: Sessions) -> None:
        super().__init__(sessions)
        folder = sessions.folder
        self.description = folder.manifest.parse(folder.path, InspectorDescription.parse)
        sessions.batch_calls = min(usable_cores(), _MAX_CALLS) if sessions.is_cpu else 1

    @property
    def classes(self) -> list[str]:
        return list(self.description.classes)

    def inspect(self, image: ImageSource) -> Result:
        """A path, a file's bytes, a Pillow image or an RGB array. A bad one is an InputError."""
        return self._inspect(self.sessions.get(1), partial(open_image, image))

    def infer(self, request: ImageSource, /) -> Result:
        return self.inspect(request)

    def _stream(self, openers: Iterable[Opener]) -> Iterator[Result | InputError]:
        """Several at once, in order. An image that cannot be read yields its error."""
        session = self.sessions.get(self.sessions.batch_calls)

        def attempt(opener: Opener) -> Result | InputError:
            try:
                return self._inspect(session, opener)
            except InputError as error:
                return error

        return prefetched(attempt, openers, max(session.calls, 2))

    def _inspect(self, session: OnnxSession, opener: Opener) -> Result:
        image = opener()
        outputs = session.run({"images": self.description.preprocessing.apply(image)[None]})
        session.require_finite(*outputs.values())
        first = {name: values[0] for name, values in outputs.items()}
        return self._result(first, float(first["score"]), image.size)

    @abstractmethod
    def _result(
        self, outputs: dict[str, Any], score: float, size_wh: tuple[int, int]
    ) -> Result: ...


class AnomalyModel(Inspector[AnomalyResult]):
    def _result(
        self, outputs: dict[str, Any], score: float, size_wh: tuple[int, int]
    ) -> AnomalyResult:
        return AnomalyResult(score, self.description.threshold, size_wh, outputs["heatmap"])


class ClassifierModel(Inspector[Classification]):
    def _result(
        self, outputs: dict[str, Any], score: float, size_wh: tuple[int, int]
    ) -> Classification:
        about, values = self.description, outputs["probabilities"].tolist()
        if len(values) != len(about.classes):
            path = self.sessions.folder.path / files.MANIFEST
            raise DamagedFile(path, "its classes are not those of the graph")
        probabilities = dict(zip(about.classes, values, strict=True))
        return Classification(
            score, about.threshold, size_wh, outputs["heatmap"], probabilities, about.good_classes
        )
