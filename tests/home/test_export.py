import json
import os
import shutil
import sys
import sysconfig

import pytest

from benchmarks.line import Server
from coach_pipeline import ModelError, Summary, load_model
from coach_pipeline.home.gate import Decision
from coach_pipeline.tasks.scores import Scores
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import file_sha256
from coach_trainer.export.onnx_graph import save_variant
from coach_trainer.export.precisions import to_int8
from tests.stored import RELEASE, unpack
from tests.support.helpers import coach, run


@pytest.fixture
def stored(home):
    return unpack(RELEASE, home)


@pytest.fixture
def image(stored):
    return min(stored.datasets.glob("parts/valid/*.jpg"))


@pytest.fixture
def version(stored, tmp_path):
    """The stored detector, with an int8 graph and a hash for each file."""
    registry = stored.registry("parts")
    folder = shutil.copytree(registry.path(1), tmp_path / "run")
    (folder / "version.json").unlink()
    save_variant(folder, "model.int8.onnx", to_int8)
    manifest = Manifest.read(folder)
    for name in ("model.int8.onnx", "model.onnx_data"):
        manifest.hashes[name] = file_sha256(folder / name)
    manifest.write(folder)
    registry.add(folder, Decision(candidate=Scores.of(Summary())), "A report.")
    registry.make_current(2)
    return registry.path(2)


def weight_of(folder):
    return sum(path.stat().st_size for path in folder.glob("model.*onnx*"))


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_an_export_of_one_precision_is_smaller_and_gives_the_same(
    version, image, tmp_path, caplog, monkeypatch, precision
):
    out = tmp_path / "out"
    monkeypatch.chdir(version)
    assert coach("models", "export", "parts", "--out", out, "--precision", precision).exit_code == 0
    assert (len(list(out.glob("*.onnx"))), weight_of(out) < 0.92 * weight_of(version)) == (1, True)
    alone, whole = load_model(out), load_model(version, "cpu", precision=precision)
    assert (list(alone.infer(image)), alone.precision) == (list(whole.infer(image)), precision)
    assert not caplog.text
    assert len({path.stat().st_mode for path in out.glob("model.*")}) == 1


def test_a_change_to_any_file_of_a_version_stops_its_export(version, tmp_path):
    (version / "model.pt").unlink()
    (version / "model.pt").write_text("other weights")
    with pytest.raises(ModelError, match=r"model\.pt has changed"):
        load_model(version)
    assert (
        "model.pt has changed" in coach("models", "export", "parts", "--out", tmp_path / "o").stderr
    )


def test_an_exported_folder_predicts_and_serves_where_coach_cannot_be_imported(image, tmp_path):
    out = tmp_path / "out"
    assert coach("models", "export", "parts", "--out", out).exit_code == 0
    expected = load_model(out).inspect(image).to_dict()
    assert expected["detections"]
    # -S leaves out the checkout, which a .pth file adds. These hide an installed coach.
    for name in ("coach_pipeline", "coach_runtime"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    python = [sys.executable, "-S"]
    packages = os.pathsep.join([str(tmp_path), sysconfig.get_path("purelib")])

    done = run(*python, out / "predict.py", image, out / "model.json", PYTHONPATH=packages)
    judged, unreadable = map(json.loads, done.stdout.splitlines())
    assert judged == {"file": str(image), **expected}
    assert (unreadable["verdict"], done.returncode) == ("error", 1)
    with Server(tmp_path / "log", command=[*python, out / "serve.py"], PYTHONPATH=packages) as line:
        _, answer = line.ask("/inspect", image.read_bytes())
    assert expected.items() <= answer.items()
