"""The parts of the report that classification and anomaly detection share."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from coach_pipeline.contract import files
from coach_pipeline.reporting.page import as_data_uri, jpeg_uri
from coach_pipeline.reporting.plots import figure, panel
from coach_pipeline.reporting.summary import Value
from coach_pipeline.tasks.base import Evidence
from coach_pipeline.tasks.inspection.parts import Parts
from coach_pipeline.tasks.intervals import percent
from coach_pipeline.tasks.verdicts import Verdicts
from coach_pipeline.vision.drawing import shrunk
from coach_pipeline.vision.labels import Sample, SortedImages

TEMPLATE = Path(__file__).with_name("templates") / "inspection.html"
CARDS, CARD_SIDE = 12, 260
_BINS = 24


def card(picture: Image.Image, sample: Sample, claim: str) -> dict[str, str]:
    return {"picture": jpeg_uri(picture), "claim": claim, "file": sample.file_name}


def thumbnail(sample: Sample) -> Image.Image:
    return shrunk(sample.open(), CARD_SIDE)[0]


def standings(
    parts: Mapping[str, Parts], verdicts: Mapping[str, Verdicts]
) -> list[dict[str, Value]]:
    return [
        {
            "split": name,
            "AUROC": str(one.auroc),
            "faulty_parts_passed": percent(verdicts[name].rate("escapes")),
            "good_parts_rejected": percent(verdicts[name].rate("false_rejects")),
        }
        for name, one in parts.items()
    ]


def histograms(parts: Mapping[str, Parts], threshold: float) -> str:
    """A panel for each split, with its good and faulty parts' scores."""
    every = np.concatenate(
        [[threshold], *(s for one in parts.values() for s in (one.good, one.faulty))]
    )
    edges, panels = np.linspace(every.min(), every.max() + 1e-6, _BINS + 1), []
    for name, one in parts.items():
        counts = {
            kind: np.histogram(s, edges)[0]
            for kind, s in (("good", one.good), ("faulty", one.faulty))
        }
        lines = {
            kind: list(zip(100 * edges.repeat(2), [0, *count.repeat(2), 0], strict=True))
            for kind, count in counts.items()
        }
        top = max(count.max() for count in counts.values())
        lines["threshold"] = [(100 * threshold, 0), (100 * threshold, top)]
        panels.append(panel(name, "score, in hundredths", lines))
    return as_data_uri(figure(panels).encode(), "image/svg+xml")


def training_suspects(evidence: Evidence) -> Iterator[tuple[Sample, str, dict[str, Any]]]:
    """Each with its own class, and what the trainer found when it left that image out."""
    if evidence.run_dir:
        train = SortedImages.read(evidence.run_dir / files.DATASET).splits["train"]
        for suspect in evidence.model.manifest["suspects"]:
            yield (sample := train.samples[suspect["row"]]), train.class_of(sample), suspect
