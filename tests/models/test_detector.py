"""What every detector does, whether its classes are fixed or asked for in words."""

import gc
import json
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from coach_pipeline import ImagePrompt, InputError, ModelError, Sam3, SetupError, load_model
from coach_runtime.models import devices
from coach_runtime.models.devices import prefetched
from tests.support.helpers import coach, edit_manifest, run

without_gpu = pytest.mark.skipif(bool(devices.find_gpus()), reason="this machine has a GPU")


@pytest.fixture
def model(detector_run):
    return load_model(detector_run.folder, device="cpu", precision="fp32")


@pytest.fixture
def images(detector_run):
    return detector_run.images


@pytest.fixture
def shipped(detector_run, tmp_path):
    """Only the files that the docs say `infer` needs."""
    (tmp_path / "shipped").mkdir()
    for name in ("model.onnx", "model.onnx_data", "tokenizer.json", "model.json"):
        if (detector_run.folder / name).exists():
            shutil.copy(detector_run.folder / name, tmp_path / "shipped")
    return tmp_path / "shipped"


def assert_same(first, second):
    assert len(first) > 0
    assert first.labels.tolist() == second.labels.tolist()
    np.testing.assert_allclose(first.scores, second.scores, atol=1e-5)
    np.testing.assert_allclose(first.boxes, second.boxes, atol=1e-2)


def top(image, prompt=None):
    return ImagePrompt(image, prompt, min_confidence=0, max_detections=5)


def test_every_form_of_an_image_gives_the_same(model, shipped, images):
    path = images[0]
    expected = model.infer(top(path))
    for source in (str(path), path.read_bytes(), Image.open(path), np.array(Image.open(path))):
        assert_same(load_model(shipped).infer(top(source)), expected)


def test_batches_and_threads_give_what_single_calls_give(model, images):
    several = ["pit", "dent", "scratch"] if model.takes_text else ["pit", "scratch"]
    requests = [top(path, "pit") for path in images[:6]]
    requests += [top(path, several) for path in images[6:]]
    with ThreadPoolExecutor(4) as pool:
        singles = list(pool.map(model.infer, requests))
    for batched, single in zip(model.infer_batch(iter(requests)), singles, strict=True):
        assert_same(batched, single)


def test_limits_are_kept_and_nothing_is_a_valid_result(model, images):
    everything = model.infer(ImagePrompt(images[0], min_confidence=0, max_detections=10**12))
    assert everything.scores.tolist() == sorted(everything.scores, reverse=True)
    cut = everything.scores[2:4].mean()
    assert len(model.infer(ImagePrompt(images[0], min_confidence=cut))) == 3
    nothing = model.infer(ImagePrompt(images[0], min_confidence=1))
    assert (nothing.boxes.shape, nothing.to_coco()) == ((0, 4), [])
    assert nothing.masks is None if model.takes_text else nothing.masks.shape == (0, 360, 480)
    assert len(nothing.to_pandas()) == len(nothing.to_supervision()) == 0


def test_detections_convert(model, images):
    found = model.infer(top(images[0], "Pit"))
    assert found.to_pandas()[["label", "category_id"]].drop_duplicates().values.tolist() == [
        ["pit", 2]
    ]
    assert found.to_supervision().class_id.tolist() == [2] * 5
    left, top_, width, height = found.to_coco(7)[0]["bbox"]
    assert [left, top_, left + width, top_ + height] == pytest.approx(found.boxes[0], abs=0.02)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": " "}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": 3}, "not text"),
        ({"min_confidence": 50}, "from 0 to 1"),
        ({"min_confidence": float("nan")}, "from 0 to 1"),
        ({"max_detections": 0}, "from 1 up"),
    ],
)
def test_a_bad_request_names_its_cause(model, images, options, cause):
    with pytest.raises(InputError, match=cause):
        model.infer(ImagePrompt(images[0], **options))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.onnx_data", None, "model.onnx_data is missing"),
        ("model.onnx_data", b"\0" * 99, "model.onnx_data is truncated"),
        ("model.onnx", b"\x08", "model.onnx is truncated"),
        ("model.json", None, "has no model.json"),
        ("model.json", b"{", "model.json is damaged"),
        ("model.json", b'{"format_version": 99}', "Upgrade coach"),
    ],
)
def test_a_damaged_model_is_refused(shipped, name, content, cause):
    (shipped / name).unlink()
    if content:
        (shipped / name).write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        load_model(shipped)


def test_another_recipes_model_is_refused(detector_run):
    with pytest.raises(ModelError, match=f"of {detector_run.result['model']}, not sam3"):
        Sam3.load(detector_run.folder)


@without_gpu
def test_cuda_never_falls_back_in_silence(shipped, monkeypatch, caplog):
    with pytest.raises(SetupError, match="no NVIDIA GPU"):
        load_model(shipped, device="cuda")
    monkeypatch.setattr(devices, "find_gpus", lambda: ["GPU 0"])  # A card without its libraries.
    with pytest.raises(SetupError, match="`cuda` extra"):
        load_model(shipped, device="cuda").backend()
    session = load_model(shipped).backend()
    assert (session.provider, session.fell_back) == ("CPUExecutionProvider", True)
    assert "Running on the CPU" in caplog.text


def test_no_part_passes_without_the_profile(detector_run, shipped, images):
    image = min(detector_run.dataset.glob("valid/good/*"), default=images[0])
    edit_manifest(shipped, thresholds={"scratch": 1.0, "pit": 1.0})
    result = load_model(shipped).inspect(image)
    assert (result.verdict, "Copy profile.npz" in result.reason) == ("error", True)
    shutil.copy(detector_run.folder / "profile.npz", shipped)
    assert load_model(shipped).inspect(image).verdict == "ok"


def test_weak_candidates_of_one_class_push_out_no_defect_of_another(model, shipped, images):
    everything = model.infer(ImagePrompt(images[0], min_confidence=0))
    first = everything[0].label
    defect = next(one for one in everything if one.label != first)
    edit_manifest(shipped, thresholds={first: 1.0, defect.label: defect.score})
    found = load_model(shipped, precision="fp32").infer(ImagePrompt(images[0], max_detections=1))
    assert (list(found), found.truncated) == ([defect], False)


def test_nothing_is_cut_at_the_stored_thresholds_and_any_other_cut_is_said(shipped, images, caplog):
    edit_manifest(
        shipped, thresholds={"scratch": 0, "pit": 0}, tiling={"size": 180, "overlap": 0.1}
    )
    model = load_model(shipped, precision="fp32")
    whole = model.infer(images[0])
    assert (len(whole) > (189 if model.takes_text else 100), whole.truncated) == (True, False)
    assert not caplog.text
    cut = model.infer(ImagePrompt(images[0], min_confidence=0))
    assert (len(cut), cut.truncated, "more than 100 detections" in caplog.text) == (100, True, True)
    out = shipped.parent / "found.json"
    done = coach("predict", shipped, images[0], "--max-detections=5", "--json", "--out", out)
    assert (json.loads(done.stdout)["truncated"], "more than 5" in done.stderr) == (1, True)


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize(
    ("size", "warns"), [((20_000, 200), True), ((4000, 3000), True), ((600, 400), False)]
)
def test_an_image_unlike_the_training_set_is_warned_of(shipped, size, warns, is_recorded, caplog):
    if not is_recorded:
        edit_manifest(shipped, image_sizes=None)
    load_model(shipped).infer(Image.new("L", size))
    assert ("is unlike the training set's" in caplog.text) == warns


def test_one_image_is_not_a_batch(model, images):
    image = Image.open(images[0])
    for one in (np.array(image), np.array(image.convert("L")), image, images[0], top(image)):
        with pytest.raises(InputError, match="For one, use infer"):
            model.infer_batch(one)
    assert len(model.infer_batch(np.stack([np.array(image)] * 2))) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"thresholds": {"scratch": 8.12, "pit": 0.5}},
        {"thresholds": {"scratch": float("nan"), "pit": 0.5}},
        {"thresholds": {}},
        {"classes": []},
        {"preprocessing": {"size": 97, "resample": "bicubic"}},
        {"tiling": {"size": 0, "overlap": 0.2}},
        {"precisions": {"CPUExecutionProvider": {"chosen": "int4"}}},
        {"hashes": {"../model.onnx": "0"}},
    ],
    ids=str,
)
def test_an_impossible_value_in_the_manifest_is_refused_by_name(shipped, images, fields):
    edit_manifest(shipped, **fields)
    with pytest.raises(ModelError, match=r"model\.json is damaged"):
        load_model(shipped, "cpu").infer(images[0])


def test_predict_loads_its_model_once(shipped, images, opened_graphs):
    assert (
        coach("predict", shipped, *images * 3, images[0].parents[1], "--precision=fp32").exit_code
        == 0
    )
    assert opened_graphs == [shipped / "model.onnx"]


def test_decoding_stays_a_bounded_way_ahead():
    taken = []
    results = prefetched(lambda n: n * n, (taken.append(n) or n for n in range(1000)), ahead=4)
    assert [next(results) for _ in range(3)] == [0, 1, 4]
    assert len(taken) == 3 + 4


def test_the_library_loads_nothing_heavy_before_it_must(shipped, images):
    script = """if True:
        import sys
        from coach_pipeline import *
        heavy = lambda: sorted({"dagster", "torch", "onnxruntime"} & set(sys.modules))
        model = load_model(sys.argv[1])
        print(heavy())
        model.infer(sys.argv[2])
        print(heavy())
    """
    assert run(sys.executable, "-c", script, shipped, images[0]).stdout == "[]\n['onnxruntime']\n"


def test_predict_writes_a_whole_coco_file_around_a_bad_image(shipped, dataset, tmp_path):
    (dataset / "train" / "torn.jpg").write_bytes(b"\xff\xd8")
    out = tmp_path / "found.json"
    options = ["--prompt=pit", "--min-confidence=0", "--max-detections=7", "--format=coco"]
    result = coach("predict", shipped, dataset, *options, "--out", out, "--json")
    assert result.exit_code == 1
    assert "torn.jpg" in result.stderr
    assert json.loads(result.stdout)["images"] == 5
    coco = COCO(out)
    assert coco.dataset["categories"] == [{"id": 2, "name": "pit"}]
    assert coco.imgs[1]["file_name"] == "train/synthetic_train_001.jpg"
    assert list(coco.imgs) == [1, 2, 3, 5, 6]
    model = load_model(shipped)
    paths = (dataset / image["file_name"] for image in coco.imgs.values())
    found = [len(model.infer(ImagePrompt(path, "pit", min_confidence=0))) for path in paths]
    assert max(found) > 7
    assert [len(coco.imgToAnns[id_]) for id_ in coco.imgs] == [min(n, 7) for n in found]


def test_predict_repeats_the_validation_predictions(detector_run, images):
    result = coach("predict", detector_run.folder, *images, "--min-confidence", "0")
    expected = detector_run.labelled_predictions()
    found = json.loads(result.stdout)["annotations"]
    assert [{key: a[key] for key in expected[0]} for a in found] == expected


def test_a_model_frees_its_session_as_soon_as_it_is_dropped(detector_run, images):
    gc.disable()
    try:
        model = load_model(detector_run.folder)
        model.infer(images[0])
        session = weakref.ref(model.backend())
        del model
        assert session() is None
    finally:
        gc.enable()
