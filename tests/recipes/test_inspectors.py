"""`anomaly` and `classifier` with their real weights, from a folder to verdicts."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks.browser import chromium
from coach_pipeline import (
    Anomaly,
    GoodParts,
    InputError,
    PatchParams,
    RunContext,
    Trainer,
    load_model,
)
from coach_runtime.models.backend import CPU, open_graph
from coach_runtime.storage import file_sha256
from coach_trainer.export.onnx_graph import save_variant
from coach_trainer.export.precisions import to_int8, to_int8_by_token
from tests.support.helpers import coach, read_json, run, train

pytestmark = [pytest.mark.podman, pytest.mark.weights]
SPOT = (20, 50, 44, 74)


def write_parts(folder, count, defect=None):
    """Brushed metal, in mixed sizes."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list("/".join(folder.parts[-2:]).encode()))
    for number in range(count):
        height, width = 112, int(rng.integers(112, 160))
        pixels = 130 + rng.normal(0, 6, (height, 1)) + rng.normal(0, 3, (height, width))
        image, mask = Image.fromarray(pixels.astype(np.uint8)), Image.new("L", (width, height))
        for picture, colour in ((image, 30 if defect == "spot" else 250), (mask, 255)):
            if defect == "spot":
                ImageDraw.Draw(picture).ellipse(SPOT, colour)
            elif defect:
                ImageDraw.Draw(picture).line((10, 20 + number, 100, 90), colour, width=3)
        image.save(folder / f"{number:02}.png")
        if defect and folder.parent.name == "test":
            (masks := folder.parents[1] / "ground_truth" / folder.name).mkdir(
                parents=True, exist_ok=True
            )
            mask.save(masks / f"{number:02}_mask.png")


@pytest.fixture(scope="module")
def anomaly(tmp_path_factory):
    data = tmp_path_factory.mktemp("data") / "tiles"
    for folder, count, defect in (
        ("train/good", 24, None),
        ("test/good", 8, None),
        ("test/spot", 6, "spot"),
    ):
        write_parts(data / folder, count, defect)
    write_parts(data / "mistakes/scratch", 1, "scratch")
    (data / "mistakes/scratch/00.png").rename(data / "train/good/mistake.png")
    return data, train(data, tmp_path_factory.mktemp("home"), image_size=126)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    data = tmp_path_factory.mktemp("data") / "sorted"
    for split, count in (("train", 12), ("valid", 5)):
        for name, defect in (("ok", None), ("spot", "spot"), ("<b>scratch", "scratch")):
            write_parts(data / split / name, count, defect)
    write_parts(data / "train/ok", 20)
    (data / "train/spot/11.png").rename(data / "train/ok/mistake.png")
    return data, train(data, tmp_path_factory.mktemp("home"), image_size=126, precisions="")


def test_anomaly_finds_real_defects_and_gives_no_rate_for_synthetic_ones(anomaly):
    result = anomaly[1].result
    metrics = result["metrics"]
    assert (result["model"], result["task"], result["promoted"]) == ("anomaly", "anomaly", True)
    assert ("auroc" not in metrics, "synthetic" in metrics["verdict"]) == (True, False)
    assert (result["escapes"], result["false_rejects"]) == (0, metrics["test_false_reject_rate"])
    assert min(metrics["synthetic_auroc"], metrics["test_auroc"], metrics["test_pixel_auroc"]) > 0.9
    assert metrics["test_pro"] > 0.7


def test_the_threshold_comes_from_every_good_image_but_the_faulty_one(anomaly):
    folder, metrics = anomaly[1].folder, anomaly[1].result["metrics"]
    assert {"looks_faulty": "train/good/mistake.png"} in metrics["left_out"]
    assert len(metrics["left_out"]) <= 3  # An image of a rare size can be named too.
    images = read_json(folder / "cross_validation.json")["images"]
    *good, faulty = sorted(one["score"] for one in images)
    assert (len(good), np.median(good) < metrics["threshold"] < faulty) == (24, True)
    assert load_model(folder).inspect(anomaly[0] / "train/good/mistake.png").verdict == "nok"


def test_int8_with_a_scale_for_each_token_stays_nearer_to_fp32(anomaly, tmp_path):
    data, trained = anomaly
    folder = shutil.copytree(trained.folder, tmp_path / "model")
    model = load_model(folder, precision="fp32")
    photos = [Image.open(path).convert("RGB") for path in data.glob("test/good/*")]
    calls = [*map(model.description.inputs, photos)]
    exact = np.concatenate([model.backend().run(call)["heatmap"].ravel() for call in calls])
    errors = []
    for rewrite in (to_int8_by_token, to_int8):
        save_variant(folder, "rounded.onnx", rewrite)
        graph = open_graph(folder / "rounded.onnx", [CPU])
        rounded = np.concatenate([graph.run(["heatmap"], call)[0].ravel() for call in calls])
        errors.append(abs(rounded - exact).mean())
    assert 0 < errors[0] < errors[1] / 2


def test_goals_last_and_the_gate_judges_verdicts(anomaly, home):
    data, trained = anomaly
    shutil.copytree(trained.home, home, symlinks=True)

    def again(*settings):
        # Whether a rate of 40% holds on eight parts is a matter of chance.
        always = "--set=image_size=126", "--set=allow=missed_goal"
        done = coach("train", data, *always, *settings, "--json")
        return done.exit_code, json.loads(done.stdout), done.stderr

    status, first, _ = again("--set=goal=false_rejects <= 40%")
    assert (status, first["gate"]) == (0, "It is version 2.")
    assert first["metrics"]["threshold"] < trained.result["metrics"]["threshold"]
    _, second, said = again()
    assert (second["gate"], "false_rejects <= 40%" in said) == ("It is version 2.", True)

    assert coach("models", "threshold", "tiles", "0.01").exit_code == 0
    status, held, _ = again()
    assert (status, "pins by hand" in held["reasons"][0]) == (3, True)
    table = read_json(Path(held["run_dir"], "gate.json"))["current"]["now"]["mistakes"]
    assert table["false_rejects"][0] == table["false_rejects"][1] > 8
    listed = json.loads(coach("models", "list", "--json").stdout)["models"]
    assert [(one["escapes"], one["false_rejects"] == 1) for one in listed] == [
        *[(0, False)] * 2,
        (0, True),
    ]
    assert coach("evaluate", "tiles", data).exit_code == 3


def test_an_anomaly_has_a_heat_map_and_a_region_on_the_defect(anomaly):
    data, trained = anomaly
    model, photo = load_model(trained.folder), data / "test/spot/00.png"
    result = model.inspect(photo)
    assert (result.verdict, result.label) == ("nok", None)
    assert result.heatmap.shape == Image.open(photo).size[::-1]
    assert result.regions.masks[0, 62, 32]
    assert result.regions.areas[0] == result.regions.masks[0].sum() < result.heatmap.size
    assert model.inspect(np.zeros((112, 112), np.uint8)).verdict == "error"
    assert model.inspect(b"").verdict == "error"
    assert model.infer(np.full((3, 4000), 130, np.uint8)).heatmap.shape == (3, 4000)
    with pytest.raises(InputError, match="not an image"):
        model.infer(b"")


def test_every_file_gets_a_verdict_and_the_exported_folder_agrees(anomaly, tmp_path, monkeypatch):
    data, trained = anomaly
    shutil.copytree(data / "test/spot", photos := tmp_path / "photos")
    (photos / "01.png").write_bytes(b"torn")
    done = coach(
        "predict", trained.folder, photos, "--format=verdicts", "--draw", tmp_path / "drawn"
    )
    lines = list(map(json.loads, done.stdout.splitlines()))
    assert [line["verdict"] for line in lines] == ["nok", "error", *["nok"] * 4]
    assert (done.exit_code, len(list(tmp_path.glob("drawn/*")))) == (1, 5)
    assert all(line.keys() >= {"file", "verdict", "score", "label"} for line in lines)
    assert "takes no --prompt" in coach("predict", trained.folder, photos, "--prompt", "x").stderr

    monkeypatch.setenv("COACH_HOME", str(trained.home))
    out = tmp_path / "line"
    assert coach("models", "export", "tiles", "--out", out).exit_code == 0
    assert sum(path.stat().st_size for path in out.rglob("*")) < 60e6
    theirs = json.loads(run(sys.executable, out / "predict.py", lines[0]["file"]).stdout)
    assert (theirs["verdict"], theirs["score"]) == (
        "nok",
        pytest.approx(lines[0]["score"], abs=1e-3),
    )


def test_evaluate_uses_the_models_own_threshold(anomaly):
    data, trained = anomaly
    result = json.loads(coach("evaluate", trained.folder, data, "--split=test", "--json").stdout)
    for name in ("auroc", "false_reject_rate"):
        assert result["metrics"][name] == trained.result["metrics"][f"test_{name}"]


def test_evaluate_takes_faulty_parts_alone(anomaly, tmp_path):
    data, trained = anomaly
    shutil.copytree(data / "test/spot", tmp_path / "returns/test/nok")
    done = coach("evaluate", trained.folder, tmp_path / "returns", "--json")
    metrics = json.loads(done.stdout)["metrics"]
    assert (metrics["escape_rate"], metrics["false_reject_rate"]) == (0, None)


def test_the_library_finds_the_same_work_done(anomaly):
    data, trained = anomaly
    context = RunContext(trained.folder, cache_dir=trained.home / "cache")
    events = Trainer().train(
        Anomaly, GoodParts.validate(data), context, PatchParams(image_size=126)
    )
    assert "already done" in str(list(events))


def test_the_classifier_names_the_defect_and_looks_at_it(classifier):
    data, trained = classifier
    assert (trained.result["model"], trained.result["promoted"]) == ("classifier", True)
    assert trained.result["metrics"]["accuracy"] > 0.9
    model = load_model(trained.folder)
    good, spot = (model.inspect(data / "valid" / name / "00.png") for name in ("ok", "spot"))
    assert [(one.verdict, one.label) for one in (good, spot)] == [("ok", "ok"), ("nok", "spot")]
    assert spot.score == pytest.approx(1 - spot.probabilities["ok"], abs=1e-5)
    assert spot.heatmap[40:84, 10:54].mean() > spot.heatmap.mean()


def test_the_classifier_rejects_a_kind_of_defect_that_it_was_never_shown(classifier):
    data, trained = classifier
    model = load_model(trained.folder)
    labels = []
    for path in sorted(data.glob("valid/ok/*")):
        image = Image.open(path).convert("RGB")
        ImageDraw.Draw(image).rectangle((70, 70, 77, 77), (170, 110, 100))
        result = model.inspect(image)
        labels.append(result.label)
        assert result.verdict == "nok"
        assert result.label != "unknown" or result.regions.masks[:, 74, 74].any()
    assert "unknown" in labels


def test_a_faulty_part_is_learnt_but_scored_as_if_it_were_new(anomaly, home, tmp_path):
    shutil.copytree(anomaly[1].home / "cache", home / "cache")
    data = Path(shutil.copytree(anomaly[0], tmp_path / "tiles"))
    write_parts(data / "train/dark", 1, "spot")
    trained = train(data, home, image_size=126, precisions="")
    assert trained.result["model"] == "anomaly"
    predictions = read_json(trained.folder / "predictions.json")
    (reported,) = (one for one in predictions if "dark" in one["file_name"])
    model = load_model(trained.folder)
    photo = data / reported["file_name"]
    assert model.description.examples == [[file_sha256(photo)]]
    on_the_line = model.predict(photo)
    as_new = model.without_example(file_sha256(photo)).predict(photo)
    assert reported["patch_map"] == pytest.approx(as_new.patch_map, abs=2e-4)
    assert abs(on_the_line.patch_map - as_new.patch_map).max() > 5e-4


@pytest.mark.browser
def test_the_reports_show_their_sections_on_a_phone(anomaly, classifier):
    with chromium() as browser:
        page = browser.new_page(offline=True, viewport={"width": 375, "height": 800})
        for trained, words in (
            (
                anomaly[1],
                ["unseen good parts", "Heat maps against masks", "Good images that look faulty"],
            ),
            (
                classifier[1],
                ["Confusion matrix", "<b>scratch", "In ok, but looks like spot", "mistake.png"],
            ),
        ):
            page.goto((trained.folder / "report.html").as_uri())
            text = page.inner_text("body")
            assert [word for word in words if word not in text] == []
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.evaluate("document.documentElement.scrollWidth") <= 375
