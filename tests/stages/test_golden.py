"""Golden samples at the gate, in a version's folder, and on the line's machine."""

import shutil

from coach_pipeline import load_model
from coach_pipeline.home.layout import Home
from tests.support.helpers import answer, coach


def test_a_version_needs_them_all_right_and_takes_them_to_the_line(compact_run, home, tmp_path):
    shutil.copytree(compact_run.home, home, symlinks=True)
    dataset = shutil.copytree(compact_run.dataset, tmp_path / "scratches")
    (home / "datasets/scratches").unlink()
    (home / "datasets/scratches").symlink_to(dataset)
    counts = answer("check", dataset)["splits"]
    registry = Home().registry("scratches")
    model = load_model(registry.current)
    paths = [*dataset.glob("train/**/*.jpg"), *sorted(dataset.glob("valid/**/*.jpg"))]
    images = {model.inspect(path).verdict: path for path in paths}
    for kind, verdict in {"good": "ok", "scratched": "nok", "missed": "ok"}.items():
        (dataset / "masters" / kind).mkdir(parents=True)
        shutil.copy(images[verdict], dataset / "masters" / kind / "1.jpg")
    (dataset / "coach.yaml").write_text("golden: masters")
    assert answer("check", dataset)["splits"] == counts

    shutil.rmtree(registry.folder)
    done = coach("models", "promote", "scratches")
    assert (done.exit_code, "masters/missed/1.jpg passes" in done.stdout) == (1, True)
    shutil.rmtree(dataset / "masters/missed")
    assert answer("models", "promote", "scratches")["version"] == 1

    exported = tmp_path / "exported"
    answer("models", "export", "scratches", "--out", exported)
    good, faulty = (min(exported.glob(f"golden/{kind}/*")) for kind in ("good", "faulty"))
    assert (good.read_bytes(), faulty.exists()) == (images["ok"].read_bytes(), True)
    faulty.unlink()
    assert "may not serve" in coach("serve", exported, "--port=0").stderr

    done = coach("models", "threshold", "scratches", 0.0001)
    assert "misjudges 1 golden sample" in done.stderr
    assert [path.parent.name for path in registry.current.glob("golden/*/*")] == ["faulty"]
