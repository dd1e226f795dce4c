"""What commands read from a folder, and what they refuse to write over."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from coach_runtime.storage import partial_path
from tests.stored import RELEASE, unpack
from tests.support.helpers import ANNOTATIONS, BIN, coach, hashes_below, wait_until


@pytest.fixture
def model(home):
    return unpack(RELEASE, home).registry("parts").current


@pytest.fixture
def photos(dataset):
    return dataset / "train"


def test_no_output_replaces_a_photo_a_label_or_a_model(model, home, photos, dataset, tmp_path):
    (run, _), photo = sorted(home.glob("runs/parts/*/")), min(photos.glob("*.jpg"))
    (notes := photos / "notes.csv").write_text("mine")
    shipped = shutil.copytree(model, tmp_path / "shipped")
    precious = [photo, photos / "new.jpg", photos / ANNOTATIONS, dataset / "valid" / ANNOTATIONS]
    precious += [model / "model.json", model / "new.csv", run / "report.html", run / "model.pt"]
    precious += [shipped / "model.onnx_data", home / "coach.yaml", home / "runs/parts/latest"]
    (link := tmp_path / "link.csv").symlink_to(photo)
    before = hashes_below(tmp_path)
    for out in (*precious, notes, link, os.devnull):
        for command in (
            ["predict", model, photos],
            ["evaluate", model, dataset],
            ["prelabel", photos, "--model-dir", model],
        ):
            refused = coach(*command, "--out", out)
            assert (refused.exit_code, str(out) in refused.stderr) == (1, True), (command[0], out)
    assert before.items() <= hashes_below(tmp_path).items()


@pytest.mark.parametrize("name", ["found.json", "found.csv", "found.jsonl"])
def test_an_earlier_result_is_replaced_even_among_the_photos(model, photos, name):
    for images in ([photos], [min(photos.glob("*.jpg"))]):
        assert coach("predict", model, *images, "--out", photos / name).exit_code == 0
    assert "train_002" not in (text := (photos / name).read_text())
    assert coach("predict", model, photos, "--prompt=", "--out", photos / name).exit_code == 1
    assert name == "found.csv" or (photos / name).read_text() == text


@pytest.mark.parametrize("name", ["found.json", "found.csv", "metadata.jsonl"])
def test_a_result_that_was_changed_is_kept(model, photos, tmp_path, name):
    command = ["predict", model, photos, "--out", out := tmp_path / name]
    out.touch()
    assert coach(*command).exit_code == 0
    out.write_text(mine := '{"file_name": "a.jpg", "label": "pit"}')
    assert ("has changed since" in coach(*command).stderr, out.read_text()) == (True, mine)


@pytest.mark.parametrize("options", [[], ["--out=labels.json"]])
def test_prelabels_are_replaced_until_they_are_corrected(
    model, photos, tmp_path, monkeypatch, options
):
    monkeypatch.chdir(tmp_path)
    command = ["prelabel", photos, "--model-dir", model, *options]
    first, second = coach(*command), coach(*command)
    assert (first.exit_code, second.exit_code) == (0, 0)
    shutil.copy(photos / ANNOTATIONS, second.stdout.strip())
    assert "has changed since" in coach(*command).stderr


def test_drawings_replace_only_drawings(model, photos, tmp_path):
    originals = shutil.copytree(photos, tmp_path / "originals")
    for folder in (originals, model / "drawn", photos / "drawn"):
        assert coach("predict", model, photos, "--draw", folder).exit_code == 1
    assert hashes_below(originals) == hashes_below(photos)
    assert [
        coach("predict", model, photos, "--draw", tmp_path / "new").exit_code for _ in "12"
    ] == [0, 0]


def test_predict_finds_images_as_the_dataset_reader_does(model, photos, dataset):
    (photos / "linked").symlink_to(dataset / "valid")
    (photos / "loop").symlink_to(photos)
    for name in (".thumbs", "__MACOSX", "unlabeled"):
        (photos / name).mkdir()
        shutil.copy(min(photos.glob("*.jpg")), photos / name / "a.jpg")
    lines = coach("predict", model, photos, "--format=jsonl").stdout.splitlines()
    folders = [json.loads(line)["file_name"].rpartition("/")[0] for line in lines]
    assert folders == ["linked", "linked", "", "", "", "unlabeled"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_predict_keeps_its_lines(model, photos, tmp_path, number):
    os.mkfifo(never := tmp_path / "never.jpg")  # Reading it waits for ever.
    for copy in range(40):
        (photos / f"{copy}.jpg").symlink_to(max(photos.glob("*.jpg")))
    out = tmp_path / "found.jsonl"
    with subprocess.Popen(
        [BIN / "coach", "predict", model, photos, never, "--out", out]
    ) as process:
        wait_until(lambda: out.exists() and out.read_text().count("\n") > 9)
        process.send_signal(number)
        with never.open("r+b", buffering=0):  # Frees a reader that waits.
            never.unlink()  # And one that is yet to come.
    assert process.returncode
    assert all(json.loads(line)["width"] == 480 for line in out.read_text().splitlines())
    assert coach("predict", model, photos / "0.jpg", "--out", out).exit_code == 0


def test_a_rerun_removes_what_a_killed_command_left_but_not_a_living_ones(model, photos, tmp_path):
    dead = [tmp_path / f".{name}.99999999-ab.partial" for name in ("found.json", "shipped")]
    (living := partial_path(tmp_path / "found.json")).touch()
    dead[0].touch()
    (dead[1] / "inside").mkdir(parents=True)
    coach("predict", model, photos, "--out", tmp_path / "found.json")
    coach("models", "export", "parts", "--out", tmp_path / "shipped")
    assert list(tmp_path.glob(".*.partial")) == [living]


def test_a_mistyped_parameter_is_an_error_wherever_it_is_given(model, dataset):
    for command in (["check", dataset], ["evaluate", model, dataset]):
        refused = coach(*command, "--set=num_epoch=5")
        assert (refused.exit_code, "Did you mean 'num_epochs'" in refused.stderr) == (1, True)
