"""The models that give one score and a heat map for each image: `anomaly` and `classifier`."""

from dataclasses import replace
from typing import Any, Self

from PIL import Image

from coach_runtime import files
from coach_runtime.errors import DamagedFile
from coach_runtime.images.decoding import ImageSource
from coach_runtime.images.detections import EMBEDDING
from coach_runtime.models.backend import Backend, Backends, require_finite
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.patch_graph import InspectorDescription
from coach_runtime.verdicts.frames import Floats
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
        outputs = backend.run(self.description.inputs(image))
        require_finite(backend, *outputs.values())
        return {name: values[0] for name, values in outputs.items()}

    def _seen(
        self, outputs: dict[str, Any], image: Image.Image, prefix: str = ""
    ) -> tuple[float, Floats, tuple[int, int]]:
        """Return a score, its map over the whole image, and the image's size."""
        grid = self.description.preprocessing
        patch_map = grid.as_image_map(outputs[f"{prefix}heatmap"], image.size)
        return float(outputs[f"{prefix}score"]), patch_map, image.size


class AnomalyModel(Inspector):
    def forward(self, image: Image.Image, backend: Backend) -> AnomalyPrediction:
        outputs = self._outputs(image, backend)
        return AnomalyPrediction(*self._seen(outputs, image), embedding=outputs.get(EMBEDDING))

    def without_example(self, sha256: str) -> Self:
        """Return this model as if it had seen neither that faulty image nor its near-duplicates."""
        examples = self.description.examples
        if not any(sha256 in hashes for hashes in examples):
            return self
        others = [[] if sha256 in hashes else hashes for hashes in examples]
        return self.with_manifest(self.folder.manifest.with_fields(examples=others))


class ClassifierModel(Inspector):
    def forward(self, image: Image.Image, backend: Backend) -> ClassPrediction:
        outputs = self._outputs(image, backend)
        probabilities = outputs["probabilities"].tolist()
        if len(probabilities) != len(self.classes):
            path = self.folder.path / files.MANIFEST
            raise DamagedFile(path, "its classes are not those of the graph")
        unknown = None
        if "unknown_score" in outputs:
            unknown = AnomalyPrediction(*self._seen(outputs, image, "unknown_"))
        return ClassPrediction(
            *self._seen(outputs, image),
            dict(zip(self.classes, probabilities, strict=True)),
            self.description.good_classes,
            unknown,
            embedding=outputs.get(EMBEDDING),
        )
