"""Flips are chosen from the data. All of it here is synthetic."""

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageOps

from coach_pipeline import Compact, OwlVit, RunContext, Sam3
from coach_pipeline.contract.events import Notice
from coach_pipeline.contract.labels import Annotation, Sample, Split
from coach_pipeline.datasets.synthetic import write_synthetic_scratches
from coach_pipeline.recipes.flips import find_asymmetries
from coach_pipeline.stages.training import make_plan
from coach_pipeline.tasks.labelled_dataset import ImageDataset
from coach_runtime.storage import file_sha256
from tests.support.helpers import SHARED_DATA

H, V = "horizontal", "vertical"
SIZE = (192, 144)


def shape(*outlines):
    mask = Image.new("L", (40, 40))
    for points, level in outlines:
        ImageDraw.Draw(mask).polygon(points, level)
    return mask


def box(left, top, right, bottom, level=255):
    return [(left, top), (right, top), (right, bottom), (left, bottom)], level


PLATE = shape(box(4, 4, 35, 35))
BRACKET = shape(box(8, 2, 15, 37), box(8, 2, 33, 9), box(8, 18, 25, 24))  # An F.
HALF_ARROW = shape(([(2, 16), (22, 16), (22, 6), (37, 19), (2, 19)], 255))
ARROW = ImageChops.lighter(HALF_ARROW, ImageOps.flip(HALF_ARROW))
MARKED = shape(box(4, 4, 35, 35), box(8, 18, 11, 21, 0))  # A chip with a small mark on its left.


def hatched(rng):
    rows, columns = np.indices((40, 40))
    phase = (rows + columns) * rng.uniform(0.5, 0.8) + rng.uniform(0, 7)
    return Image.fromarray((128 + 127 * np.sin(phase)).astype(np.uint8))


def anywhere(rng):
    return rng.integers(10, np.subtract(SIZE, 50)).tolist()


def near(rng, x, y):
    return rng.integers(-2, 3, 2) + np.array([x, y])


def either(flip, part, rare=0.5):
    """Make scenes with a part of class 0, or its flipped twin of class 1."""

    def scene(rng):
        label = int(rng.random() < rare)
        drawn = part(rng) if callable(part) else part
        return [(label, flip(drawn) if label else drawn, anywhere(rng))]

    return scene


def only_the_twin_is_labelled(scene):
    return lambda rng: [(0 if label else None, *rest) for label, *rest in scene(rng)]


def turned(scene):
    def turn(part, rng):
        return part.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR)

    return lambda rng: [(label, turn(part, rng), place) for label, part, place in scene(rng)]


def by_side(rng):
    label = int(rng.integers(2))
    return [(label, PLATE, (rng.integers(5, 50) + 97 * label, anywhere(rng)[1]))]


def beside_each_other(rng):
    x, y = rng.integers(0, 100), anywhere(rng)[1]
    return [(0, PLATE, (x, y)), (1, PLATE, (x + 52, y))]


def in_a_fixture(rng):
    label = int(rng.random() < 0.2)
    return [(0 if label else None, ImageOps.mirror(MARKED) if label else MARKED, near(rng, 76, 52))]


def misplaced_any_way(rng):
    flips = [ImageOps.mirror, ImageOps.flip, lambda part: part.rotate(180)]
    if rng.random() < 0.7:
        return [(None, BRACKET, anywhere(rng))]
    return [(0, flips[rng.integers(3)](BRACKET), anywhere(rng))]


def unsorted(scene):
    return lambda rng: [(int(rng.integers(2)), *rest) for _, *rest in scene(rng)]


def draw(folder, scene, count=30, seed=0):
    """Draw each scene's parts on noise, under a lamp that is always brighter on the right."""
    rng, samples = np.random.default_rng(seed), []
    for number in range(count):
        belt = rng.normal(np.linspace(50, 90, SIZE[0]), 6, SIZE[::-1])
        image, annotations = Image.fromarray(belt.astype(np.uint8)), []
        for label, part, (x, y) in scene(rng):
            image.paste(int(rng.integers(170, 230)), (x, y), part)
            left, top, right, bottom = part.getbbox() + rng.normal(0, 0.7, 4)
            if label is not None:
                annotations.append(
                    Annotation(label, (x + left, y + top, right - left, bottom - top))
                )
        path = folder / f"{number}.bmp"
        image.save(path)
        sha256 = file_sha256(path)
        samples.append(Sample(number, path.name, str(path), sha256, *SIZE, tuple(annotations)))
    return Split(category_ids=[1, 2], samples=samples, classes=["first", "second"])


UPRIGHT = ARROW.rotate(90)
SCENES = {
    "a mirrored part is the defect": (
        only_the_twin_is_labelled(either(ImageOps.mirror, BRACKET, rare=0.3)),
        {H, V},
    ),
    "an upside-down part is the defect": (
        only_the_twin_is_labelled(either(ImageOps.flip, UPRIGHT, rare=0.1)),
        {V},
    ),
    "any wrong way round is the defect": (misplaced_any_way, {H, V}),
    "a small mark shows the wrong way round": (in_a_fixture, {H}),
    "classes differ by a small mark": (either(ImageOps.mirror, MARKED), {H}),
    "classes differ by direction": (either(ImageOps.mirror, ARROW), {H}),
    "classes differ by slant": (either(ImageOps.mirror, hatched), {H, V}),
    "classes differ by hand, at any angle": (turned(either(ImageOps.mirror, BRACKET)), {H, V}),
    "classes differ by side": (by_side, {H}),
    "classes differ by their side of each other": (beside_each_other, {H}),
    "symmetric parts": (either(ImageOps.mirror, PLATE), set()),
    "either direction in each class": (unsorted(either(ImageOps.mirror, ARROW)), set()),
    "arrows at any angle": (turned(either(ImageOps.mirror, ARROW)), set()),
    "either hand in each class": (unsorted(turned(either(ImageOps.mirror, BRACKET))), set()),
}


@pytest.mark.parametrize(("scene", "refused"), SCENES.values(), ids=SCENES)
def test_only_an_axis_that_changes_nothing_is_flipped(tmp_path, scene, refused):
    assert set(find_asymmetries(draw(tmp_path, scene), [H, V])) == refused


BAR = shape(box(2, 17, 37, 22))


def upright(part):
    return part.transpose(Image.Transpose.TRANSPOSE)


@pytest.mark.parametrize(
    ("scene", "is_refused"),
    [
        (either(upright, BAR), True),
        (only_the_twin_is_labelled(either(upright, BAR, rare=0.3)), True),
        (by_side, True),
        (turned(either(upright, BAR)), False),
    ],
    ids=["lengthwise or across", "across is the defect", "by side", "any angle"],
)
def test_rows_and_columns_swap_only_where_that_changes_nothing(tmp_path, scene, is_refused):
    assert bool(find_asymmetries(draw(tmp_path, scene), ["diagonal"])) == is_refused


@pytest.mark.parametrize("size", [(1, 1), (30_000, 8)])
def test_blank_images_of_any_shape_and_odd_boxes_show_no_direction(tmp_path, size):
    boxes = [(0, 0, *size), (0, 0, 0, 0), (1e15, -1e15, 5, 5)]
    objects = tuple(Annotation(label % 2, box) for label, box in enumerate(boxes))
    samples = []
    for number in range(6):
        path = tmp_path / f"{number}.png"
        Image.new("L", size, 40 * number).save(path)
        samples.append(Sample(number, path.name, str(path), file_sha256(path), *size, objects))
    train = Split(category_ids=[1, 2], samples=samples, classes=["first", "second"])
    assert not find_asymmetries(train, [H, V])


def plan(recipe, folder, run, **params):
    """Return the flips of the job that would train the folder, and what was said of them."""
    events = []
    context = RunContext(run, runner="local")
    dataset = ImageDataset.validate(folder)
    job = make_plan(recipe, dataset, context, recipe.params_type(**params), events.append).job
    said = [e.message for e in events if isinstance(e, Notice) and "flips" in e.message]
    return job, said


def flips_of(job):
    return job.params["horizontal_flips"], job.params["vertical_flips"]


@pytest.fixture(scope="module")
def arrows(tmp_path_factory):
    """Arrows to the right and to the left, as two classes in YOLO's format."""
    folder = tmp_path_factory.mktemp("arrows")
    (folder / "data.yaml").write_text("names: [right, left]")
    for seed, split in enumerate(("train", "valid")):
        for kind in ("images", "labels"):
            (folder / split / kind).mkdir(parents=True)
        for sample in draw(
            folder / split / "images", either(ImageOps.mirror, ARROW), 16, seed
        ).samples:
            (arrow,) = sample.annotations
            corner, size = np.reshape(arrow.box_xywh, (2, 2)) / SIZE
            row = " ".join(map(str, [arrow.label, *(corner + size / 2), *size]))
            (folder / split / "labels" / f"{sample.id}.txt").write_text(row)
    return folder


@pytest.fixture
def base(tmp_path):
    """A job needs only a hash of the base weights."""
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text("{}")
    (tmp_path / "base/model.safetensors").write_text("weights")
    return tmp_path / "base"


@pytest.mark.parametrize("recipe", [Compact, OwlVit, Sam3], ids=lambda recipe: recipe.name)
def test_the_job_holds_the_choice_and_the_user_is_told(tmp_path, arrows, base, recipe):
    job, said = plan(recipe, arrows, tmp_path / "run", checkpoint=base)
    assert flips_of(job) == (False, True)
    assert not job.params.get("diagonal_flips")
    assert said[:2] == [
        "Chose horizontal_flips: false, because examples of 'right' look different when flipped.",
        "Chose vertical_flips: true, because flipped images look like the others.",
    ]


def test_true_and_false_overrule_the_data(tmp_path, arrows, base):
    forced = {"horizontal_flips": True, "vertical_flips": False}
    job, said = plan(Compact, arrows, tmp_path / "run", checkpoint=base, **forced)
    assert flips_of(job) == (True, False)
    assert [sentence[:27] for sentence in said] == ["Chose diagonal_flips: false"]


def test_a_run_keeps_the_flips_that_it_began_with(tmp_path, arrows, base):
    began, _ = plan(Compact, arrows, tmp_path, checkpoint=base, horizontal_flips=True)
    began.write(tmp_path / "job.json")
    assert plan(Compact, arrows, tmp_path, checkpoint=base) == (began, [])


def test_the_synthetic_scratches_keep_both_flips(tmp_path, base):
    write_synthetic_scratches(tmp_path / "parts", train=24, valid=2)
    job, _ = plan(Compact, tmp_path / "parts", tmp_path / "run", checkpoint=base)
    assert flips_of(job) == (True, True)


@pytest.mark.shared_data
def test_real_cells_that_are_lit_from_one_side_keep_both_flips():
    train = ImageDataset.validate(SHARED_DATA / "bccd").labels.splits["train"]
    assert not find_asymmetries(train, [H, V])
