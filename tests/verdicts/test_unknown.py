"""A detector's verdict on what no label taught it."""

import numpy as np
import pytest
from PIL import Image

from coach_runtime.images.cell_maps import join_maps
from coach_runtime.images.tiling import Tiling, tiles_of
from coach_runtime.verdicts.operating_point import DetectorPrediction, OperatingPoint, decide
from coach_runtime.verdicts.rules import Rules
from tests.verdicts.test_rules import PIT, THRESHOLDS, found

ON_THE_PIT, ELSEWHERE = (2, 3), (15, 12)  # The row and column of a cell of 5 pixels.


def judged(rows, cells, score=0.9, limit=0.6, **rules):
    unknown_map = np.full((20, 20), 0.2, np.float32)
    for row, column in cells:
        unknown_map[row : row + 2, column : column + 2] = score
    point = OperatingPoint(THRESHOLDS, Rules.parse({"rules": rules}), unknown_threshold=limit)
    return decide(DetectorPrediction(found(*rows), unknown_map), point)


@pytest.mark.parametrize(
    ("rows", "cells", "options", "label"),
    [
        ([], [], {}, None),
        ([], [ELSEWHERE], {}, "unknown"),
        ([], [ELSEWHERE], {"score": 0.59}, None),
        ([], [ELSEWHERE], {"limit": None}, None),
        ([PIT], [ELSEWHERE], {}, "pit"),
        ([PIT], [ON_THE_PIT], {"min_size": 11}, None),
        ([PIT], [ON_THE_PIT], {"ignore": ["pit"]}, None),
        ([PIT], [ON_THE_PIT], {"count": {"pit": 1}}, None),
        ([PIT], [ON_THE_PIT, ELSEWHERE], {"ignore": ["pit"]}, "unknown"),
        ([], [ELSEWHERE], {"region": [0, 0, 50, 100]}, None),
        ([], [ELSEWHERE], {"region": [50, 0, 100, 100]}, "unknown"),
        ([], [ELSEWHERE], {"min_size": 8}, "unknown"),
        ([], [ELSEWHERE], {"min_size": 20}, None),
        ([], [ELSEWHERE], {"min_area": 400}, None),
    ],
)
def test_only_what_no_detection_or_rule_accounts_for_is_unknown(rows, cells, options, label):
    result = judged(rows, cells, **options)
    assert (result.verdict, result.label) == ("nok" if label else "ok", label)


def test_the_score_is_that_of_what_counts_and_not_of_a_mark_outside_the_region():
    def score(outside):
        unknown_map = np.full((20, 20), 0.2, np.float32)
        unknown_map[2:5, 2:5] = outside
        unknown_map[14:17, 14:17] = 0.7
        rules = Rules.parse({"rules": {"region": [50, 0, 100, 100]}})
        point = OperatingPoint(THRESHOLDS, rules, unknown_threshold=0.6)
        return decide(DetectorPrediction(found(), unknown_map), point).score

    assert score(0.99) == pytest.approx(score(0.2), abs=0.01)


def test_the_verdict_has_its_region_and_the_detections_that_the_rules_allow():
    result = judged([PIT], [ON_THE_PIT, ELSEWHERE], ignore=["pit"])
    line = result.to_dict()
    (region,) = line["regions"]
    assert region["box"] == pytest.approx([60, 75, 70, 85], abs=2)
    assert [one["label"] for one in line["detections"]] == ["pit"]
    assert result.threshold == 0.5 < result.score < 1
    drawn = np.asarray(result.draw(Image.new("RGB", (100, 100))))
    assert drawn[80, 65].any()
    assert drawn[10, 15].any()


@pytest.mark.parametrize("size_wh", [(1000, 700), (333, 2001), (256, 256), (257, 300)])
def test_the_maps_of_tiles_join_with_each_peak_in_its_place(size_wh):
    tiles = tiles_of(size_wh, Tiling(256, 0.2))
    spot = np.array(size_wh) * 0.9
    maps = np.full((len(tiles), 16, 16), 0.1, np.float32)
    for one, tile in zip(maps, tiles, strict=True):
        column, row = (spot - tile[:2]) // 16
        if 0 <= min(row, column) <= max(row, column) < 16:
            one[int(row), int(column)] = 1
    joined = join_maps(list(maps), tiles, size_wh)
    peaks = (np.argwhere(joined == 1)[:, ::-1] + 0.5) * size_wh / joined.shape[::-1]
    assert joined.min() == pytest.approx(0.1)
    assert 0 < np.abs(peaks - spot).max() < 24
