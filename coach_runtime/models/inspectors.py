"""The models that give one score and a heat map for each image: `anomaly` and `classifier`."""

from dataclasses import replace
from typing import Any

from PIL import Image

from coach_runtime import files
from coach_runtime.errors import DamagedFile
from coach_runtime.images.decoding import ImageSource
from coach_runtime.images.detections import EMBEDDING
from coach_runtime.models.backend import Backend, Backends, require_finite
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.patch_graph import InspectorDescription
from coach_runtime.verdicts.operating_point import AnomalyPrediction, ClassPrediction, judge
from coach_runtime.verdicts.results import Verdict


class Inspector(ImageModel):
    is_light = True

    def __init__(self, folder: ModelFolder, backends: Backends) -> None:
        self.description = folder.manifest.parse(folder.path, InspectorDescription.parse)
        super().__init__(folder, backends, self.description.threshold)

    @property
    def classes(self) -> list[str]:
        return list(self.description.classes)

    def infer(self, request: ImageSource, /) -> Verdict:
        """Judge any image that can be read, with no check of its frame. Raise for the others."""
        prediction = self.forward(self.reader.open(request), self.backend(1))
        return replace(judge(prediction, self.operating_point), bit_depth=self.reader.bit_depth)

    def _outputs(self, image: Image.Image, backend: Backend) -> dict[str, Any]:
        outputs = backend.run({"images": self.description.preprocessing.apply(image)[None]})
        require_finite(backend, *outputs.values())
        return {name: values[0] for name, values in outputs.items()}


class AnomalyModel(Inspector):
    def forward(self, image: Image.Image, backend: Backend) -> AnomalyPrediction:
        outputs = self._outputs(image, backend)
        return AnomalyPrediction(
            float(outputs["score"]),
            outputs["heatmap"],
            image.size,
            embedding=outputs.get(EMBEDDING),
        )


class ClassifierModel(Inspector):
    def forward(self, image: Image.Image, backend: Backend) -> ClassPrediction:
        outputs = self._outputs(image, backend)
        probabilities = outputs["probabilities"].tolist()
        if len(probabilities) != len(self.classes):
            path = self.folder.path / files.MANIFEST
            raise DamagedFile(path, "its classes are not those of the graph")
        return ClassPrediction(
            float(outputs["score"]),
            outputs["heatmap"],
            image.size,
            dict(zip(self.classes, probabilities, strict=True)),
            self.description.good_classes,
            embedding=outputs.get(EMBEDDING),
        )
