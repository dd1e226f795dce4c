import shutil

import pytest

from coach_pipeline import ModelError, Summary, load_model
from coach_pipeline.home.gate import Decision
from coach_pipeline.home.layout import Home
from coach_pipeline.tasks.scores import Scores
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import file_sha256
from coach_trainer.export.onnx_graph import save_variant
from coach_trainer.export.precisions import to_int8
from tests.support.helpers import coach


@pytest.fixture
def version(owlvit_run, tmp_path):
    """With int8, whichever precision the run chose."""
    run, registry = shutil.copytree(owlvit_run.folder, tmp_path / "run"), Home().registry("parts")
    save_variant(run, "model.int8.onnx", to_int8)
    manifest = Manifest.read(run)
    manifest.hashes["model.int8.onnx"] = file_sha256(run / "model.int8.onnx")
    manifest.write(run)
    registry.add(run, Decision(candidate=Scores.of(Summary())), "A report.")
    registry.make_current(1)
    return registry.path(1)


def weight_of(folder):
    return sum(path.stat().st_size for path in folder.glob("model.*onnx*"))


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_an_export_of_one_precision_is_smaller_and_gives_the_same(
    version, scratches, tmp_path, caplog, monkeypatch, precision
):
    out, image = tmp_path / "out", min(scratches.glob("valid/*.jpg"))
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
