"""Exported models that give one verdict for each image: `anomaly` and `classifier`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar

from PIL import Image

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import DamagedFile
from coach_pipeline.runtime.devices import usable_cores
from coach_pipeline.runtime.image_model import ImageModel, Opener
from coach_pipeline.runtime.prefetch import prefetched
from coach_pipeline.runtime.session import OnnxSession, Sessions
from coach_pipeline.vision.detections import EMBEDDING
from coach_pipeline.vision.images import ImageSource
from coach_pipeline.vision.inspections import AnomalyResult, Classification, HeatmapResult
from coach_pipeline.vision.patch_grid import InspectorDescription

_MAX_CALLS = 4
Result = TypeVar("Result", bound=HeatmapResult)


class Inspector(ImageModel, Generic[Result]):
    def __init__(self, sessions: Sessions) -> None:
        super().__init__(sessions)
        folder = sessions.folder
        self.description = folder.manifest.parse(folder.path, InspectorDescription.parse)
        self._threshold = self.description.threshold
        sessions.batch_calls = min(usable_cores(), _MAX_CALLS) if sessions.is_cpu else 1

    @property
    def classes(self) -> list[str]:
        return list(self.description.classes)

    def infer(self, request: ImageSource, /) -> Result:
        """As `inspect`, but it judges any image that it can read, and raises for the others."""
        result = self._judge(self.sessions.get(1), self._reader.open(request))
        return replace(result, _bit_depth=self._reader.bit_depth)

    def _stream(self, openers: Iterable[Opener]) -> Iterator[Result]:
        """`infer` for several at once, in order."""
        session = self.sessions.get(self.sessions.batch_calls)
        return prefetched(lambda one: self._judge(session, one()), openers, max(session.calls, 2))

    def _judge(self, session: OnnxSession, image: Image.Image) -> Result:
        outputs = session.run({"images": self.description.preprocessing.apply(image)[None]})
        session.require_finite(*outputs.values())
        first = {name: values[0] for name, values in outputs.items()}
        result = self._result(first, float(first["score"]), image.size)
        return replace(result, _embedding=first.get(EMBEDDING))

    @abstractmethod
    def _result(
        self, outputs: dict[str, Any], score: float, size_wh: tuple[int, int]
    ) -> Result: ...


class AnomalyModel(Inspector[AnomalyResult]):
    def _result(
        self, outputs: dict[str, Any], score: float, size_wh: tuple[int, int]
    ) -> AnomalyResult:
        threshold = self.description.threshold
        return AnomalyResult(score, threshold, size_wh, outputs["heatmap"], self._rules)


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
