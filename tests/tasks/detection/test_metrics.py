import copy
from xml.etree import ElementTree

import numpy as np
import pytest

from coach_pipeline import Epoch, Step, Summary
from coach_pipeline.contract.average_precision import average_precision
from coach_pipeline.contract.labels import Annotation, Sample, Split
from coach_pipeline.reporting.conclusion import Conclusion
from coach_pipeline.reporting.page import Background, render
from coach_pipeline.reporting.plots import Curves
from coach_pipeline.tasks.detection.metrics import score_detections
from coach_pipeline.tasks.detection.parity import compare
from coach_runtime.images.masks import encode_mask, mask_area
from tests.support.helpers import pycocotools_ap

IDS = [3, 1, 8]


def filled(box):
    mask = np.zeros((100, 100), bool)
    mask[box[1] : box[1] + box[3], box[0] : box[0] + box[2]] = True
    return encode_mask(mask)


def random_case(seed):
    """A split and noisy results, with crowds, tied scores, floods and an unused class."""
    random = np.random.default_rng(seed)
    samples, results = [], []
    for id_ in random.permutation(6).tolist():
        annotations = []
        for _ in range(id_):
            box, label = random.integers(10, 45, 4).tolist(), int(random.integers(2))
            annotations.append(Annotation(label, tuple(box), random.random() < 0.2, filled(box)))
            for _ in range(random.choice([0, 1, 2, 2, 2, 2, 3, 120]) if seed else 2):
                guess = (box + random.integers(-5, 6, 4)).tolist()
                found = {"image_id": id_, "category_id": IDS[label], "bbox": guess}
                results.append(
                    {**found, "score": round(random.random(), 1), "segmentation": filled(guess)}
                )
        samples.append(Sample(id_, "", "", "", 100, 100, tuple(annotations)))
    return Split(category_ids=IDS, samples=samples), results


@pytest.mark.parametrize("kind", ["bbox", "segm"])
@pytest.mark.parametrize("seed", range(25))
def test_scores_equal_pycocotools(seed, kind):
    split, results = random_case(seed)
    coco = {
        "images": [{"id": s.id, "width": 100, "height": 100} for s in split.samples],
        "categories": [{"id": id_} for id_ in IDS],
        "annotations": [
            {
                "image_id": s.id,
                "category_id": IDS[a.label],
                "bbox": list(a.box_xywh),
                "segmentation": a.mask,
                "area": mask_area(a.mask),
                "iscrowd": int(a.crowd),
            }
            for s in split.samples
            for a in s.annotations
        ],
    }
    score, _ = average_precision(split, results, kind)
    assert (score.ap, score.ap50) == pytest.approx(pycocotools_ap(coco, results, kind), abs=1e-9)


def test_one_perfect_box_scores_1_and_nothing_scores_0():
    split = Split(
        category_ids=[0, 1], samples=[Sample(0, "", "", "", 9, 9, (Annotation(0, (1, 1, 5, 5)),))]
    )
    perfect = [{"image_id": 0, "category_id": 0, "bbox": [1, 1, 5, 5], "score": 0.5}]
    split.classes = ["seen", "unseen"]
    scores = score_detections(split, perfect)
    assert scores.values == pytest.approx({"ap": 1, "ap50": 1})
    assert scores.tables["per_class"][1]["ap"] is None
    assert score_detections(split, []).values["ap"] == 0


@pytest.mark.parametrize(
    ("corrupt", "fault"),
    [
        (lambda r: r.update(score=r["score"] + 0.01), "score"),
        (lambda r: r["bbox"].__setitem__(0, r["bbox"][0] + 1), "box"),
        (lambda r: r.update(segmentation=filled([0, 0, 9, 9])), "mask"),
        (lambda r: r.update(category_id=8), "box"),
    ],
)
def test_parity_notices_one_changed_detection(corrupt, fault):
    split, reference = random_case(0)
    candidate = copy.deepcopy(reference)
    assert compare(split, reference, candidate).faults == []
    corrupt(candidate[0])
    assert any(found.startswith(fault) for found in compare(split, reference, candidate).faults)


def test_a_long_run_draws_a_small_curve():
    steps = (
        Step(step=n, total_steps=20_000, epoch=1, loss=1 / n, learning_rate=1)
        for n in range(1, 20_001)
    )
    epoch = Epoch(epoch=1, total_epochs=1, step=1, loss=1, metrics={"a<p": 0.0}, best=True)
    svg = Curves([*steps, epoch]).svg()
    loss, _ = ElementTree.fromstring(svg).findall(".//{*}polyline")
    heights = [float(point.split(",")[1]) for point in loss.get("points").split()]
    assert len(heights) == 201
    assert heights == sorted(heights)
    without_steps, _ = ElementTree.fromstring(Curves([epoch]).svg()).findall(".//{*}polyline")
    assert without_steps.get("points")


def test_names_stay_text_in_any_recipes_report():
    name = "<script>alert(1)</script>"
    scores = Summary({"ap": None}, {"per_class": [{"class": name}]})
    page = render(
        Background(name, lineage={"params": name}), Conclusion("bad", [name]), scores, None
    )
    assert "<script>" not in page
    assert page.count("&lt;script&gt;") == 5
    assert "not measurable" in page
