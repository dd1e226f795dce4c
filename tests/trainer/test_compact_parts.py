import json
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from coach_pipeline import CompactParams, SettingsError
from coach_pipeline.contract.job import Job
from coach_pipeline.contract.labels import Annotation, LabelledImages, Sample, Split
from coach_runtime.images.masks import encode_mask
from coach_runtime.storage import file_sha256
from coach_trainer import small_models
from coach_trainer.cache import ArrayStore
from coach_trainer.job import _time_limit_news
from coach_trainer.loop import Loop, clock
from coach_trainer.loop.weights import copy_weights, write_weights
from coach_trainer.recipes.compact import augment
from coach_trainer.recipes.compact.backbone import load_mobilenet
from coach_trainer.recipes.compact.crops import Cropper
from coach_trainer.recipes.compact.network import Network
from coach_trainer.recipes.compact.plan import make_plan, make_schedule
from coach_trainer.recipes.compact.sampler import Sampler
from tests.support.sessions import make_session
from tests.support.training_tasks import Line, fit, of_type


def sample_of(size, *annotations, path=None):
    return Sample(0, "a.png", str(path), file_sha256(path) if path else "", *size, annotations)


def plan_for(size, box, **params):
    split = Split(category_ids=[1], samples=[sample_of(size, Annotation(0, (0, 0, *box)))])
    return make_plan(split, CompactParams(**params))


@pytest.mark.parametrize(
    ("size", "box", "input_size", "tile", "crop"),
    [
        ((200, 200), (60, 90), (224, 224), None, (224, 224)),
        ((4000, 3000), (2000, 1500), (320, 256), None, (320, 256)),
        ((2560, 256), (120, 60), (1280, 128), None, (160, 128)),
        ((640, 640), (32, 32), (640, 640), None, (160, 160)),
        ((512, 512), (7, 7), (1024, 1024), None, (160, 160)),
        ((4000, 3000), (20, 20), (768, 768), 768, (160, 160)),
        ((16000, 200), (20, 20), (2048, 192), 2048, (160, 160)),
    ],
)
def test_the_plan_follows_the_images_and_the_objects(size, box, input_size, tile, crop):
    plan = plan_for(size, box)
    assert plan.preprocessing.size_wh == input_size
    assert (plan.tiling and plan.tiling.size, plan.crop_wh) == (tile, crop)


def test_the_users_sizes_win():
    plan = plan_for((4000, 3000), (20, 20), image_size=256, tile_size=500)
    assert (plan.preprocessing.size_wh, plan.tiling.size) == ((256, 256), 500)


@pytest.mark.parametrize(
    ("size", "input_size"), [((900, 900), (256, 256)), ((2000, 500), (512, 128))]
)
def test_image_size_is_the_side_of_a_square_with_the_inputs_area(size, input_size):
    assert plan_for(size, (50, 50), image_size=256).preprocessing.size_wh == input_size


def test_an_image_size_that_makes_a_strip_too_long_is_refused():
    with pytest.raises(SettingsError, match="Give at most 915, or set tile_size"):
        plan_for((16000, 200), (20, 20), image_size=916)
    assert plan_for((16000, 200), (20, 20), image_size=915).preprocessing.size_wh == (8192, 96)


@pytest.mark.parametrize(("revision", "input_size"), [(None, "192 x 128"), (1, "224 x 160")])
def test_a_stored_job_keeps_image_size_as_the_longer_side(tmp_path, dataset, revision, input_size):
    events = []
    session = make_session(
        tmp_path / "run", CompactParams(image_size=192), dataset=dataset, emit=events.append
    )
    session.cache.mkdir(exist_ok=True)
    stored = session.job.model_dump(exclude={"size_is_longer_side"})
    job = Job.model_validate(stored | {"recipe": "compact", "revision": revision})
    small_models.compact(replace(session, job=job)).prepare()
    assert f"resized to {input_size}" in events[-1].message


def test_a_job_of_the_first_release_keeps_its_input_its_schedule_and_its_network():
    split = Split(category_ids=[1], samples=[sample_of((640, 640), Annotation(0, (0, 0, 32, 32)))])
    first = CompactParams.of_job({})
    assert make_plan(split, first).preprocessing.size_wh == (384, 384)
    assert (first.network, first.optimizer, first.gradient_accumulation) == ("large", "adamw", 1)
    schedule = make_schedule(30, False, first)
    assert (schedule.epochs, schedule.epoch_size) == (6, 668)


@pytest.mark.parametrize(
    ("images", "has_masks", "views", "minutes"),
    [
        (57, False, 12_000, 9),
        (1440, False, 115_200, 9),
        (300, True, 24_000, 14),
        (9000, False, 720_000, 18),
    ],
)
def test_the_schedule_follows_the_dataset(images, has_masks, views, minutes):
    schedule = make_schedule(images, has_masks, CompactParams())
    assert (schedule.epochs * schedule.epoch_size, schedule.minutes) == (views, minutes)


def test_cracks_count_as_lines_and_a_part_that_lies_askew_does_not():
    rows, columns = np.indices((100, 100)) - 50

    def has_lines(*masks):
        objects = (
            Annotation(n, (0, 0, 100, 100), mask=encode_mask(m)) for n, m in enumerate(masks)
        )
        split = Split(category_ids=[1, 2], samples=[sample_of((100, 100), *objects)])
        return make_plan(split, CompactParams()).has_lines

    crack, askew = abs(rows - columns) < 4, abs(rows) + abs(columns) < 50
    assert (has_lines(crack), has_lines(askew), has_lines(crack, askew)) == (True, False, False)


CHANGES = {
    "relit": augment.relit,
    "mirrored": lambda crop, _: augment.flipped(crop, 0),
    "upside down": lambda crop, _: augment.flipped(crop, 1),
    "transposed": lambda crop, _: augment.transposed(crop),
    "rotated": augment.rotated,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("size", [(200, 150), (1500, 900)])
def test_in_every_view_the_box_and_the_mask_lie_on_the_object(tmp_path, size, change):
    mask = np.zeros(size[::-1], bool)
    mask[20:60, 5:35], mask[30:40, 15:25] = True, False
    Image.fromarray(mask).save(path := tmp_path / "a.png")
    sample = sample_of(size, Annotation(0, (5, 20, 30, 40), mask=encode_mask(mask)), path=path)
    plan = make_plan(Split(category_ids=[1], samples=[sample]), CompactParams())
    cropper = Cropper(plan, ArrayStore(tmp_path, 0, print), path.parents[-1])
    rngs = map(np.random.default_rng, range(20))
    crops = [change(cropper.crop(sample, *sample.annotations, plan.crop_wh, r), r) for r in rngs]
    shown = [crop for crop in crops if len(crop.boxes)]
    assert len(shown) >= 15
    for crop in shown:
        bright = (crop.pixels[..., 0] > 0.6 * crop.pixels.max()).numpy()
        rows, columns = np.nonzero(bright)
        corners = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert crop.boxes[0].tolist() == pytest.approx(corners, abs=1.6)
        covered = crop.masks[crop.mask_rows[0]].numpy() > 127
        assert (covered != bright).sum() < 0.2 * bright.sum()


def test_good_parts_and_rare_classes_get_their_share():
    labels = [0] * 64 + [1] * 4 + [None] * 900
    samples = [sample_of((9, 9), *[Annotation(c, (0, 0, 1, 1))] * (c is not None)) for c in labels]
    drawn = map(Sampler(samples).sample, np.linspace(0, 1, 1000))
    counts = Counter(s.annotations[0].label if s.annotations else None for s in drawn)
    assert counts == pytest.approx({0: 560, 1: 140, None: 300}, abs=3)


def test_a_time_limit_skips_steps_and_still_ends_the_schedule(tmp_path, monkeypatch):
    task = Line(batch_size=1, num_epochs=10, warmup_fraction=0)
    monkeypatch.setattr(clock.time, "perf_counter", lambda: len(task.seen))  # A second a step.
    task.max_seconds = 20
    history, events = fit(task, tmp_path)
    assert (len(task.seen), len(history.epochs), history.stop_reason) == (20, 10, None)
    assert of_type(events, "step")[-1].learning_rate < 0.01 * task.params.learning_rate


def test_too_short_a_time_limit_says_so():
    with pytest.raises(SettingsError, match="too short to learn anything"):
        CompactParams(time_limit=0.1)
    assert [_time_limit_news(steps, 6000).type for steps in (40, 900)] == ["warning", "notice"]


def trainer_for(tmp_path, classes, outlined=True, **more):
    """Ten images, of which three are empty. Masks have a hole, and a part that lies apart."""
    tmp_path.mkdir(exist_ok=True)
    mask = np.zeros((64, 64), bool)
    mask[8:40, 8:40], mask[16:24, 16:24], mask[44:48, 8:12] = True, False, True
    Image.fromarray(mask).save(path := tmp_path / "a.png")
    rle = encode_mask(mask) if outlined else None
    objects = [
        [Annotation(n % len(classes), (8, 8, 32, 40), mask=rle)] * (n > 2) for n in range(10)
    ]
    samples = [
        Sample(n, "a.png", str(path), file_sha256(path), 64, 64, tuple(o))
        for n, o in enumerate(objects)
    ]
    split = Split(category_ids=list(range(len(classes))), samples=samples)
    params = CompactParams(
        **{"image_size": 64, "num_epochs": 1, "epoch_size": 6, "batch_size": 1} | more
    )
    session = make_session(tmp_path / "run", params)
    session.cache.mkdir(exist_ok=True)
    labels = LabelledImages(classes=classes, splits={"train": split, "valid": split})
    labels.write(session.run / "dataset.json")
    return small_models.compact(session)


@pytest.mark.parametrize("classes", [1, 200])
def test_odd_datasets_train(tmp_path, classes):
    history = Loop(
        trainer_for(tmp_path, [f"c{n}" for n in range(classes)]), tmp_path / "run"
    ).train()
    assert math.isfinite(history.final_loss)
    assert "mask_ap" in history.best.metrics


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_it_learns_in_a_gpus_precisions_as_in_fp32(tmp_path, monkeypatch, dtype):
    """The backward pass and the loss scaler are the real ones, on the CPU."""

    def losses_in(dtype):
        monkeypatch.setattr("coach_trainer.loop.optimiser.low_precision", lambda *_: dtype)
        trainer = trainer_for(tmp_path / str(dtype), ["pit"], epoch_size=160, batch_size=2)
        loop = Loop(trainer, tmp_path / str(dtype) / "run")
        losses = [loop.train_step().loss for _ in range(loop.total_steps)]
        assert all(weight.isfinite().all() for weight in trainer.model.parameters())
        return losses[0], np.mean(losses[-10:])

    (first, last), (exact_first, exact_last) = losses_in(dtype), losses_in(None)
    assert first == pytest.approx(exact_first, rel=0.1)
    assert last == pytest.approx(exact_last, rel=0.25)
    assert last < first / 2


def test_a_warm_start_matches_classes_by_name(tmp_path):
    old = trainer_for(tmp_path, ["pit", "scratch"], outlined=False).model
    old.classify.out.bias.data = torch.tensor([1.0, 2.0])
    write_weights(tmp_path, copy_weights(old))
    (new := trainer_for(tmp_path, ["dent", "scratch", "pit"])).start_from(tmp_path / "model.pt")
    assert new.model.classify.out.bias.tolist() == pytest.approx([-4.595, 2, 1], abs=1e-3)
    assert torch.equal(new.model.locate.out.weight[:4], old.locate.out.weight)


def test_pixels_are_normalised_as_the_weights_were_trained(tmp_path):
    (base := tmp_path / "base").mkdir()
    small_models.save_small_mobilenet(base)
    config = {"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    (base / "config.json").write_text(json.dumps(config))
    backbone = load_mobilenet(make_session(tmp_path / "run", CompactParams(), base=base))
    white = torch.full((1, 32, 32, 3), 255, dtype=torch.uint8)
    expected = backbone.frozen(torch.full((1, 3, 32, 32), 2.0))[-1]
    torch.testing.assert_close(
        Network(backbone, "small", 1, False).frozen_features(white), expected
    )
