"""`ok` is a positive finding: the frame must be a usable picture of the trained product."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks import degradations
from coach_pipeline import load_model
from coach_runtime.verdicts.frame_checks import FrameChecks, FrameLimits, ranges_of
from coach_runtime.verdicts.frames import measure
from coach_runtime.verdicts.operating_point import AnomalyPrediction, OperatingPoint, decide
from coach_runtime.verdicts.profile import Measured, Profile
from tests.stored import LINE, unpack
from tests.support.helpers import read_json
from tests.support.pictures import save_noise

MILDER = degradations.MILDER


def washer(seed, size=(240, 180)):
    """A synthetic ring on a mat, a little off centre, in a light that varies."""
    rng = np.random.default_rng(seed)
    image, centre = Image.new("L", size, 70), np.add(size, rng.uniform(-6, 6, 2)) / 2
    ImageDraw.Draw(image).circle(centre.tolist(), 0.33 * size[1], outline=190, width=22)
    pixels = np.asarray(image) * rng.uniform(0.9, 1.1) + rng.normal(0, 4, size[::-1])
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")


def checks_of(images, are_good=True):
    measured = [Measured(measure(image)) for image in images]
    profile = Profile.of(measured[8:], measured[:8], "")
    fields = {"frame_ranges": ranges_of(profile, np.full(len(images), are_good))}
    return FrameChecks.parse(json.loads(json.dumps(fields)), profile, 0.5)


@pytest.fixture(scope="module")
def checks():
    return checks_of([washer(seed) for seed in range(40)])


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    folder = tmp_path_factory.mktemp("others")
    return degradations.common([[save_noise(folder / f"{n}.png")] for n in range(2)])


def degraded(image, way):
    return way(image, np.random.default_rng(0))


def test_clean_frames_pass(checks):
    assert [checks.fault(measure(washer(seed))) for seed in range(100, 150)] == [None] * 50


def test_no_common_degradation_passes(checks, common):
    faults = {
        name: checks.fault(measure(degraded(washer(99), way))) for name, way in common.items()
    }
    assert [name for name, fault in faults.items() if not fault] == []


@pytest.mark.parametrize(
    ("way", "words"),
    [
        ("defocus of 0.5%", "blurred. Check the focus"),
        ("upright motion blur of 5%", "blurred. Check the focus"),
        ("40% of the light", "darker"),
        ("twice the light", "brighter"),
        ("a fogged lens", "little contrast"),
        ("a BMP with 10% of zeros", "of it is an empty band"),
        ("half the size", "120 x 90 pixels"),
        ("a yellow lamp", "does not look like the product"),
        ("a torn frame", "Check"),
    ],
)
def test_the_reason_names_the_cause(checks, way, words):
    assert words in checks.fault(measure(degraded(washer(99), MILDER[way])))


def test_noise_is_named(checks, common):
    assert "noisy" in checks.fault(measure(degraded(washer(99), common["noise of sigma 40"])))


@pytest.mark.parametrize("size", [(60, 900), (2000, 1500), (180, 240), (220, 196)])
def test_another_size_or_shape_is_refused(checks, size):
    assert "wrong size or shape" in checks.fault(measure(washer(99).resize(size)))


def test_what_the_training_images_have_is_no_fault():
    def framed(seed):
        image = washer(seed, (200 + 7 * (seed % 40), 180))
        image.paste(0, (0, 0, image.width, 40))
        return image

    checks = checks_of([framed(seed) for seed in range(40)])
    assert [checks.fault(measure(framed(seed))) for seed in range(100, 120)] == [None] * 20


def test_one_bad_training_image_does_not_let_its_like_pass():
    blurred = degraded(washer(0), MILDER["defocus with sensor noise"])
    checks = checks_of([*(washer(seed) for seed in range(1, 40)), blurred])
    assert checks.fault(measure(degraded(washer(99), MILDER["defocus with sensor noise"])))


def test_a_good_part_passes_where_every_training_image_has_a_defect():
    def scratched(seed):
        image, rng = washer(seed), np.random.default_rng(seed)
        ImageDraw.Draw(image).line(rng.uniform(20, 160, 4).tolist(), (255, 255, 255), 4)
        return image

    checks = checks_of([scratched(seed) for seed in range(40)], are_good=False)
    assert [checks.fault(measure(washer(seed))) for seed in range(100, 120)] == [None] * 20


@pytest.mark.parametrize(
    ("way", "score", "verdict"),
    [(None, 0.1, "ok"), ("a fogged lens", 0.1, "error"), ("a fogged lens", 0.9, "nok")],
)
def test_only_an_ok_turns_into_an_error(checks, way, score, verdict):
    image = degraded(washer(99), MILDER[way]) if way else washer(99)
    prediction = AnomalyPrediction(score, np.zeros((2, 2)), image.size, frame=measure(image))
    assert decide(prediction, OperatingPoint({"nok": 0.5}, frame_checks=checks)).verdict == verdict


@pytest.mark.parametrize(("score", "verdict"), [(0.9, "nok"), (0.1, "error")])
def test_a_backlit_part_with_a_piece_missing_stays_nok(score, verdict):
    def backlit(width):
        image = Image.new("RGB", (100, 100), "white")
        image.paste((40, 40, 40), (10, 0, 10 + width, 100))
        return measure(image)

    point = OperatingPoint({"nok": 0.5}, frame_limits=FrameLimits.of([backlit(30)]))
    prediction = AnomalyPrediction(score, np.zeros((4, 4), np.float32), (100, 100))
    assert decide(replace(prediction, frame=backlit(10)), point).verdict == verdict
    assert decide(replace(prediction, frame=backlit(6)), point).verdict == "error"


def test_a_released_model_judges_clean_parts_as_it_did(home):
    stored = unpack(LINE, home)
    models = {name: load_model(stored.registry(name).current) for name in ("plates", "sorted")}
    for file, (verdict, score) in read_json(home / "verdicts.json").items():
        result = models[file.split("/")[1]].inspect(home / file)
        assert (result.verdict, result.score) == (verdict, pytest.approx(score, abs=1e-3))


def test_a_released_model_gets_the_checks_from_its_profile(home, common):
    model = load_model(unpack(LINE, home).registry("sorted").current)
    part = Image.open(home / "datasets/sorted/valid/ok/00.jpg").convert("RGB")
    # That profile has one sharpness for both directions, and this blur runs along the grain.
    ways = [way for name, way in common.items() if name != "motion blur of 10%"]
    frames = [*(degraded(part, way) for way in ways), part.resize((64, 900))]
    assert model.inspect(part).verdict == "ok"
    assert "ok" in {model.infer(frame).verdict for frame in frames}
    assert "ok" not in {model.inspect(frame).verdict for frame in frames}


def test_a_file_of_several_pages_is_an_error(home, tmp_path):
    model = load_model(unpack(LINE, home).registry("sorted").current)
    good, faulty = (Image.open(home / f"datasets/sorted/valid/{n}/00.jpg") for n in ("ok", "spot"))
    good.save(path := tmp_path / "part.tif", save_all=True, append_images=[faulty])
    result = model.inspect(path)
    assert (result.verdict, "several pages" in result.reason) == ("error", True)
