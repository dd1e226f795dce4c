"""The parts of the report that classification and anomaly detection share."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from coach_pipeline.contract.labels import Sample
from coach_pipeline.reporting.page import as_data_uri, jpeg_uri
from coach_pipeline.reporting.plots import figure, panel
from coach_pipeline.reporting.summary import Value
from coach_pipeline.tasks.inspection.parts import Parts
from coach_pipeline.tasks.intervals import percent, share
from coach_pipeline.tasks.labelled_parts import Verdicts
from coach_runtime.images.drawing import shrunk

TEMPLATE = Path(__file__).with_name("templates") / "inspection.html"
CARDS, CARD_SIDE = 12, 260
_BINS = 24
_MAX_LEFT_OUT = 100


def card(picture: Image.Image, sample: Sample, claim: str) -> dict[str, str]:
    return {"picture": jpeg_uri(picture), "claim": claim, "file": sample.file_name}


def thumbnail(sample: Sample) -> Image.Image:
    return shrunk(sample.open(), CARD_SIDE)[0]


def standings(
    parts: Mapping[str, Parts], verdicts: Sequence[Verdicts | None]
) -> list[dict[str, Value]]:
    """Return a row for each split."""
    counts = [one.mistakes() for one in verdicts if one]
    return [
        {
            "split": name,
            "AUROC": str(one.auroc),
            "faulty_parts_passed": percent(share(*mistakes["escapes"])),
            "good_parts_rejected": percent(share(*mistakes["false_rejects"])),
        }
        for (name, one), mistakes in zip(parts.items(), counts, strict=True)
    ]


def left_out(samples: Sequence[Sample]) -> dict[str, tuple[str, list[dict[str, str]]]]:
    """Return the gallery of the images that are filed as good, and look faulty."""
    note = (
        "They were left out of the model and of its threshold. Move each faulty one to a folder of "
        "its defect. To have a good one learnt, put a copy in DIR/good and run: coach labels add "
        "NAME DIR"
    )
    cards = [card(thumbnail(sample), sample, "Left out") for sample in samples[:_MAX_LEFT_OUT]]
    if len(samples) > len(cards):
        note = f"These are {len(cards)} of {len(samples):,}, and metrics.json names all. {note}"
    return {"Good images that look faulty": (note, cards)}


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
