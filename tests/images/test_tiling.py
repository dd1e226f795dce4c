import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from coach_pipeline import Detections, ImagePrompt, OwlVitParams, load_model
from coach_pipeline.contract.labels import Annotation, Sample
from coach_runtime.images.masks import encode_mask
from coach_runtime.images.tiling import Tiling, join_tiles, tiles_of
from coach_trainer.detection.views import examples_of
from coach_trainer.loop import Loop
from coach_trainer.recipes import owlvit
from tests.support.helpers import ANNOTATIONS, coach, edit_manifest
from tests.support.sessions import make_session

SIZE, TILING = (1000, 700), Tiling(size=300, overlap=0.2)
TILES = tiles_of(SIZE, TILING)


@given(st.integers(1, 5000), st.integers(64, 2000), st.floats(0.05, 0.5))
def test_tiles_cover_the_image_and_overlap(length, size, overlap):
    tiles = tiles_of((length, 1), Tiling(size=size, overlap=overlap))
    assert (tiles[0][0], tiles[-1][2]) == (0, length)
    assert {right - left for left, _, right, _ in tiles} == {min(size, length)}
    assert all(a[2] - b[0] >= overlap * size - 1 for a, b in pairwise(tiles))


def shape(kind, corners):
    canvas = Image.new("1", SIZE)
    getattr(ImageDraw.Draw(canvas), kind)(corners, fill=1, width=3)
    return canvas


def perfect(objects, tile):
    """What a faultless detector finds in a tile, of (label, score, picture) objects."""
    seen = [(label, score, p.crop(tile)) for label, score, p in objects if p.crop(tile).getbbox()]
    return Detections(
        boxes=np.array([p.getbbox() for *_, p in seen], np.float32).reshape(-1, 4),
        scores=np.array([score for _, score, _ in seen], np.float32),
        labels=np.array([label for label, *_ in seen], np.str_),
        category_ids=tuple(label for label, *_ in seen),
        image_size_wh=(300, 300),
        mask_rles=tuple(encode_mask(np.array(p)) for *_, p in seen),
    )


def joined(objects, limit=100, thresholds=None):
    return join_tiles([perfect(objects, tile) for tile in TILES], TILES, SIZE, limit, thresholds)


POINT = st.tuples(st.integers(0, SIZE[0] - 1), st.integers(0, SIZE[1] - 1))


@settings(max_examples=40, phases=[Phase.generate])
@given(st.sampled_from(["line", "ellipse"]), POINT, POINT)
def test_an_object_comes_out_once_and_whole_wherever_the_seams_lie(kind, start, end):
    corners = [start, end] if kind == "line" else [*map(min, start, end), *map(max, start, end)]
    if not (picture := shape(kind, corners)).getbbox():
        return
    found = joined([("a", 0.9, picture)])
    assert found.boxes.tolist() == [list(picture.getbbox())]
    assert np.array_equal(found.masks[0], np.array(picture))


def test_neighbours_and_other_classes_stay_apart_and_limits_hold():
    across, beside = shape("line", [100, 100, 900, 130]), shape("line", [100, 160, 900, 190])
    objects = [("a", 0.9, across), ("b", 0.8, across), ("a", 0.7, beside)]
    found = joined(objects)
    assert found.labels.tolist() == ["a", "b", "a"]
    assert found.boxes.tolist() == [list(picture.getbbox()) for *_, picture in objects]
    assert joined(objects, limit=2).labels.tolist() == ["a", "b"]
    assert joined(objects, thresholds={"a": 0.8, "b": 0.85}).labels.tolist() == ["a"]
    assert joined([]).boxes.shape == (0, 4)


def test_a_doubtful_piece_does_not_enlarge_a_sure_object():
    found = [perfect([], tile) for tile in TILES]
    found[0] = perfect([("a", 0.9, shape("rectangle", [250, 50, 299, 90]))], TILES[0])
    found[1] = perfect([("a", 0.1, shape("rectangle", [250, 50, 500, 90]))], TILES[1])
    assert join_tiles(found, TILES, SIZE, 100).boxes[0].tolist() == [250, 50, 300, 91]


def test_a_tile_is_labelled_with_only_what_shows_in_it():
    picture = shape("line", [20, 20, 980, 680])
    left, top, right, bottom = picture.getbbox()
    scratch = Annotation(
        0, (left, top, right - left, bottom - top), mask=encode_mask(np.array(picture))
    )
    examples = examples_of(Sample(1, "", "", "ab" * 32, *SIZE, (scratch,)), TILING)
    labelled = [example for example in examples if example.sample.annotations]
    assert 3 < len(labelled) < len(examples) < len(TILES)
    for example in labelled:
        x, y, width, height = example.sample.annotations[0].box_xywh
        x, y = x - example.tile[0], y - example.tile[1]
        assert (x, y, x + width, y + height) == picture.crop(example.tile).getbbox()


def test_training_takes_tiles(tmp_path, dataset, small_owlvit):
    params = OwlVitParams(image_size=96, tile_size=192, num_epochs=3, learning_rate=3e-3)
    recipe = owlvit.recipe(
        make_session(tmp_path / "run", params, base=small_owlvit, dataset=dataset)
    )
    assert 3 < len(recipe.example_names) <= 3 * 9
    history = Loop(recipe, tmp_path / "run").train()
    assert history.final_loss < history.epochs[0].loss


def test_a_tiled_model_finds_in_a_mosaic_what_it_finds_in_each_part(detector_run, tmp_path):
    folder = shutil.copytree(detector_run.folder, tmp_path / "model")
    edit_manifest(folder, tiling={"size": 360, "overlap": 0})
    parts = [np.array(Image.open(p))[:, :360] for p in detector_run.images[:3]]
    model = load_model(folder, precision="fp32")
    alone = model.infer_batch(parts, min_confidence=0, max_detections=1)
    mosaic = ImagePrompt(np.hstack(parts), min_confidence=0, max_detections=1000)
    for found in model.infer_batch([mosaic, mosaic]):
        assert found.image_size_wh == (1080, 360)
        for place, one in enumerate(alone):
            row = abs(found.scores - one.scores[0]).argmin()
            assert found.boxes[row] == pytest.approx(one.boxes[0] + [360 * place, 0] * 2, abs=0.1)


def test_the_check_proposes_a_tile_size_that_ends_its_warning(tmp_path):
    scratch = {
        "bbox": [100, 100, 203, 200],
        "segmentation": [[100, 100, 103, 100, 303, 300, 300, 300]],
    }
    for seed, split in enumerate(("train", "valid")):
        (tmp_path / split).mkdir()
        noise = np.random.default_rng(seed).integers(0, 255, (6, 8), np.uint8)
        Image.fromarray(noise).resize((4000, 3000), 0).save(tmp_path / split / "a.jpg")
        coco = {
            "images": [{"id": 1, "file_name": "a.jpg"}],
            "categories": [{"id": 1, "name": "scratch"}],
            "annotations": [{"id": 1, "image_id": 1, "category_id": 1, **scratch}],
        }
        (tmp_path / split / ANNOTATIONS).write_text(json.dumps(coco))

    def warnings(*options):
        checked = coach("check", tmp_path, "--model=owlvit", "--json", *options)
        problems = json.loads(checked.stdout)["problems"]
        return [p["message"] for p in problems if p["code"] == "small-objects"]

    assert "`tile_size: 768`" in warnings()[0]
    assert not warnings("--set=tile_size=768")
