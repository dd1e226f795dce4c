"""`coach drift` and its statistics, with a released model, which has no profile of its own."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from scipy import stats

from coach_pipeline import ModelError, load_model
from coach_pipeline.datasets.synthetic import write_synthetic_scratches
from coach_runtime.models.drift import find_profile
from coach_runtime.verdicts import drift as comparison
from coach_runtime.verdicts.frames import Frame, measure
from coach_runtime.verdicts.profile import Measured, Profile
from tests.stored import RELEASE, unpack
from tests.support.helpers import coach
from tests.support.threads import overlapping


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpack(RELEASE, tmp_path_factory.mktemp("drift") / "home")


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    write_synthetic_scratches(
        folder := tmp_path_factory.mktemp("drift") / "parts", train=45, valid=25
    )
    return folder


def drift(released, *arguments):
    done = coach("drift", released.registry("parts").current, *arguments, "--json")
    return json.loads(done.stdout) | {"exit": done.exit_code}


def stained(image):
    image.paste((200, 40, 40), (100, 100, 300, 250))
    return image


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda image: image, None),
        (lambda image: image.point(lambda level: level * 0.7), "darker"),
        (lambda image: image.point(lambda level: level * 1.3), "brighter"),
        (lambda image: image.filter(ImageFilter.GaussianBlur(1.5)), "blurred"),
        (lambda image: image.crop((0, 0, 300, 360)), "another size"),
    ],
)
def test_it_says_what_has_changed(released, parts, tmp_path, change, kind):
    for path in parts.glob("valid/*.jpg"):
        change(Image.open(path)).save(tmp_path / f"{path.stem}.png", compress_level=1)
    found = drift(released, tmp_path, "--reference", parts / "train")
    assert (found["drifted"], found["score"] >= 1, found["exit"]) == (bool(kind), bool(kind), 0)
    assert not kind or (kind in found["changes"] and kind in found["message"])


def test_it_finds_the_few_that_are_unlike_anything_seen(released, parts, tmp_path):
    photos = shutil.copytree(parts / "valid", tmp_path / "photos")
    for path in (odd := sorted(photos.glob("*.jpg"))[::3]):
        stained(Image.open(path)).save(path, quality=90)
    (photos / "torn.jpg").write_text("")
    found = drift(released, photos, "--reference", parts / "train", "--draw", tmp_path / "sheet")
    assert "unlike anything seen" in found["changes"]
    assert {one["file"] for one in found["most_unlike"][: len(odd)]} == set(map(str, odd))
    assert (found["exit"], "torn.jpg" in found["errors"][0], found["images"]) == (1, True, 25)
    assert Image.open(tmp_path / "sheet/most_unlike.jpg").width > 1000


def test_too_few_images_are_too_few_to_tell(released, parts):
    found = drift(released, *sorted(parts.glob("valid/*.jpg"))[:19])
    assert (found["drifted"], found["score"]) == (False, None)
    assert "19 image(s) are too few to tell" in found["message"]


def test_an_older_model_finds_its_training_images_in_a_home_that_has_moved(released, tmp_path):
    current = released.registry("parts").current
    profile = find_profile(load_model(current))
    assert profile.trained == len(list(released.datasets.glob("parts/train/*.jpg")))
    alone = shutil.copytree(current, tmp_path / "alone")
    refused = coach("drift", alone, released.datasets / "parts/valid")
    assert (refused.exit_code, "--reference" in refused.stderr) == (1, True)
    assert "takes no images" in coach("drift", released.registry("puzzles").current, alone).stderr


def test_a_profile_comes_back_as_it_was_and_damage_is_named(released, parts, tmp_path):
    profile, path = find_profile(load_model(released.registry("parts").current)), tmp_path / "p.npz"
    profile.write(path)
    measured = [Measured(measure(Image.open(photo))) for photo in parts.glob("valid/*1.jpg")]
    assert Profile.read(path).novelty(measured) == pytest.approx(profile.novelty(measured))
    assert set(overlapping(lambda: Profile.read(path).trained)) == {profile.trained}
    whole = path.read_bytes()
    for content in (b"", whole[:200], whole[:300] + bytes(20) + whole[320:]):
        path.write_bytes(content)
        with pytest.raises(ModelError, match=r"p\.npz is damaged"):
            Profile.read(path)
    np.savez(path, format_version=3)
    with pytest.raises(ModelError, match="Upgrade coach"):
        Profile.read(path)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 2**32))
def test_any_image_can_be_measured(width, height, seed):
    pixels = np.random.default_rng(seed).integers(0, 1 + seed % 256, (height, width, 3), np.uint8)
    frame = measure(Image.fromarray(pixels))
    assert np.isfinite([*frame.measures.values(), *frame.layout, *frame.embedding]).all()


@pytest.mark.parametrize(("count", "before"), [(15, 0), (20, 10), (30, 30)])
def test_the_chance_of_so_many_is_the_beta_binomials(count, before):
    chance = stats.betabinom.sf(count - 1, 50, before + 0.5, 100 - before + 0.5)
    expected = min(stats.norm.isf(chance) / 3.5, (count / 50 - before / 100) / 0.1)
    found = comparison._excess("", np.arange(50) < count, before / 100, 100, "{}")
    assert found.score == pytest.approx(expected)


@pytest.mark.parametrize(
    ("valid", "now", "is_drift"), [(0, -0.2, True), (0.15, -0.2, False), (0.4, -0.5, True)]
)
def test_a_gap_between_train_and_valid_raises_the_limit_only_so_far(valid, now, is_drift):
    def table(*sharpness):
        rows = [np.random.default_rng(0).normal([5, -1, one], 0.05, (50, 3)) for one in sharpness]
        return dict(zip(("brightness", "contrast", "sharpness"), np.vstack(rows).T, strict=True))

    profile = Profile(table(0, valid) | {"width": np.ones(100)}, 50, "", None, None)
    changes = comparison._shifts(profile, np.ones(100, bool), table(now), np.zeros(50, bool))
    assert [change.kind for change in changes if change.score >= 1] == ["blurred"] * is_drift


def frames(rng, count, brightness, sharpness, score):
    rows = rng.normal([brightness, -1, sharpness], 0.03, (count, 3))
    return [
        Measured(
            Frame(
                dict(zip(("brightness", "contrast", "sharpness"), row, strict=True))
                | {"width": 64, "height": 64},
                np.zeros(4, np.float32),
                rng.normal(size=8).astype(np.float32),
            ),
            score,
        )
        for row in rows
    ]


@pytest.mark.parametrize("good_parts", [15, 0])
def test_a_line_of_good_parts_is_no_drift_from_a_dataset_of_faulty_ones(good_parts):
    rng = np.random.default_rng(0)
    splits = [frames(rng, good_parts, 5, -1, 0) + frames(rng, 85, 4.95, -1.3, 1) for _ in range(2)]
    is_good = np.array([one.score == 0 for split in splits for one in split])
    profile = Profile.of(*splits, "").with_labels(is_good)

    def changes(brightness, sharpness=-1):
        window = frames(rng, 49, brightness, sharpness, 0) + frames(rng, 1, 4.95, -1.3, 1)
        drift = comparison.compare(profile, window, comparison.Scoring("", 0.5))
        return [change.kind for change in drift.changes]

    assert not any(changes(5) for _ in range(100))
    assert (changes(5 + np.log(0.7)), changes(5, -1.8)) == (["darker"], ["blurred"])


def test_a_model_that_finds_unknown_defects_is_trusted_on_the_parts_that_it_passes():
    rng = np.random.default_rng(0)
    profile = Profile.of(frames(rng, 100, 5, -1, 0), frames(rng, 50, 5, -1, 0), "")

    def kinds(score, **scoring):
        window = frames(rng, 50, 5, -1, score)
        for one in window:
            one.frame.embedding[:] += 5
        drift = comparison.compare(profile, window, comparison.Scoring("", 0.5, **scoring))
        return {change.kind for change in drift.changes}

    assert (kinds(0), kinds(0, rejects_unknown=True)) == ({"unlike anything seen"}, set())
    assert kinds(1, rejects_unknown=True) == {"unlike anything seen", "more rejects"}
