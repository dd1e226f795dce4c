"""Exported models that give one verdict for each image: `anomaly` and `classifier`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar, cast

from PIL import Image

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import DamagedFile
from coach_pipeline.runtime.devices import usable_cores
from coach_pipeline.runtime.image_model import ImageModel, Opener
from coach_pipeline.runtime.prefetch import prefetched
from coach_pipeline.runtime.session import OnnxSession, Sessions
from coach_pipeline.verdicts.frames import Floats
from coach_pipeline.verdicts.inspections import AnomalyResult, Classification, HeatmapResult
from coach_pipeline.verdicts.operating_point import judge
from coach_pipeline.verdicts.predictions import AnomalyPrediction, ClassPrediction, Prediction
from coach_pipeline.vision.detections import EMBEDDING
from coach_pipeline.vision.images import ImageSource
from coach_pipeline.vision.patch_grid import InspectorDescription

_MAX_CALLS = 4
Result = TypeVar("Result", bound=HeatmapResult)


class Inspector(ImageModel, Generic[Result]):
    def __init__(self, sessions: Sessions) -> None:
        folder = sessions.folder
        self.description = folder.manifest.parse(folder.path, InspectorDescription.parse)
        super().__init__(sessions, self.description.threshold)
        sessions.batch_calls = min(usable_cores(), _MAX_CALLS) if sessions.is_cpu else 1

    @property
    def classes(self) -> list[str]:
        return list(self.description.classes)

    def infer(self, request: ImageSource, /) -> Result:
        """As `inspect`, but it judges any image that it can read, and raises for the others."""
        prediction, _ = self._run_on(self.sessions.get(1), self._reader.open(request))
        result = judge(prediction, self.operating_point)
        return cast(Result, replace(result, _bit_depth=self._reader.bit_depth))

    def _predict_all(self, openers: Iterable[Opener]) -> Iterator[Any]:
        """Yield each image's prediction, in order, working on several at once."""
        session = self.sessions.get(self.sessions.batch_calls)
        return prefetched(lambda one: self._predict(session, one()), openers, max(session.calls, 2))

    def _run_on(self, session: OnnxSession, image: Image.Image) -> tuple[Prediction, Floats | None]:
        outputs = session.run({"images": self.description.preprocessing.apply(image)[None]})
        session.require_finite(*outputs.values())
        first = {name: values[0] for name, values in outputs.items()}
        return self._prediction(first, image.size), first.get(EMBEDDING)

    @abstractmethod
    def _prediction(self, outputs: dict[str, Any], size_wh: tuple[int, int]) -> Prediction: ...


class AnomalyModel(Inspector[AnomalyResult]):
    def _prediction(self, outputs: dict[str, Any], size_wh: tuple[int, int]) -> Prediction:
        return AnomalyPrediction(float(outputs["score"]), outputs["heatmap"], size_wh)


class ClassifierModel(Inspector[Classification]):
    def _prediction(self, outputs: dict[str, Any], size_wh: tuple[int, int]) -> Prediction:
        about, values = self.description, outputs["probabilities"].tolist()
        if len(values) != len(about.classes):
            path = self.sessions.folder.path / files.MANIFEST
            raise DamagedFile(path, "its classes are not those of the graph")
        probabilities = dict(zip(about.classes, values, strict=True))
        score, patch_map = float(outputs["score"]), outputs["heatmap"]
        return ClassPrediction(score, patch_map, size_wh, probabilities, about.good_classes)
