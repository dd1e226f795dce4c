"""Operators' marks as labels, where a verdict says all that a label would."""

import base64
from contextlib import suppress

from coach_pipeline.contract.errors import InputError, ModelError
from coach_pipeline.contract.hashes import file_sha256
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.datasets.checks.similarity import perceptual_hash
from coach_pipeline.datasets.corrections import LabelSet
from coach_pipeline.home.layout import Home
from coach_pipeline.serving.marks import Marks
from coach_pipeline.vision.images import glance
from coach_pipeline.vision.labels import Annotation, Sample

SOURCE = "operators' marks"


def adopt_marks(home: Home, name: str) -> int:
    """Adds the new ones as a set, and counts them. One that was withdrawn stays so."""
    if not (marks := Marks(home.inspections(name)).all()):
        return 0
    try:
        fields = Manifest.read(home.registry(name).current).fields
    except ModelError:
        return 0
    if (good := fields.get("good_classes")) is None:  # A detector needs outlines.
        return 0
    classes, store = fields["classes"], home.labels(name)
    choices = {"ok": good, "nok": [class_ for class_ in classes if class_ not in good]}
    adopted = {
        (sample.sha256[:16], one.classes[sample.annotations[0].label])
        for one in store.sets()
        if one.source == SOURCE
        for sample in one.samples
    }
    new = LabelSet(source=SOURCE, classes=classes, samples=[], hashes=[])
    for mark in (mark for mark in marks if len(choices[mark.verdict]) == 1):
        if (mark.image.stem, class_ := choices[mark.verdict][0]) in adopted:
            continue
        with suppress(InputError, FileNotFoundError):  # It may have been marked again meanwhile.
            (width, height), small = glance(mark.image.read_bytes(), str(mark.image))
            whole = Annotation(classes.index(class_), (0, 0, width, height))
            depth = None if small.peak is None else min(fields.get("bit_depth") or 16, small.depth)
            file = mark.image.name, str(mark.image), file_sha256(mark.image)
            new.samples.append(Sample(mark.image.stem, *file, width, height, (whole,), depth))
            new.hashes.append(base64.b64encode(perceptual_hash(small.image)).decode())
    if new.samples:
        with suppress(InputError):  # The sensor and a run have both found them.
            store.add(new)
    return len(new.samples)
