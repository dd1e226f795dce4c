"""An exported text-prompted detector, as the library offers it."""

from collections.abc import Iterable, Sequence

from coach_pipeline.contract.errors import InputError
from coach_pipeline.runtime.engine import Engine, Request
from coach_pipeline.runtime.request import ImagePrompt
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.images import ImageSource


class DetectorModel:
    """Load it once and call it many times, from any number of threads."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def classes(self) -> list[str]:
        return [class_.name for class_ in self._engine.description.classes]

    @property
    def provider(self) -> str:
        """The ONNX Runtime provider that really runs the model."""
        return self._engine.session.provider

    @property
    def precision(self) -> str:
        """`fp32`, `fp16` or `int8`: the graph that really runs."""
        return self._engine.precision

    def infer(self, request: ImagePrompt | ImageSource) -> Detections:
        """A bare image is asked for the trained classes, at the stored thresholds."""
        return self.infer_batch([request])[0]

    def infer_batch(
        self,
        images: Iterable[ImagePrompt | ImageSource],
        prompts: str | Sequence[str] | None = None,
        *,
        min_confidence: float | None = None,
        max_detections: int = 100,
    ) -> list[Detections]:
        """Ask every image all the prompts. An ImagePrompt among them brings its own instead."""
        if isinstance(images, str | bytes):
            raise InputError("infer_batch takes several images. For one, use infer.")

        def request(item: ImagePrompt | ImageSource) -> Request:
            if not isinstance(item, ImagePrompt):
                item = ImagePrompt(
                    item, prompts, min_confidence=min_confidence, max_detections=max_detections
                )
            return self._engine.pose(item)

        results = []
        for result in self._engine.detect(map(request, images)):
            if isinstance(result, InputError):
                raise result
            results.append(result)
        return results
