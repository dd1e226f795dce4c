"""Identical weights are stored once, and a home keeps to its limit."""

import os
import shutil

import onnx

from coach_pipeline import load_model
from coach_pipeline.home import weights as sharing
from coach_pipeline.home.cleaning import clean, home_bytes, keep_within_limit
from coach_pipeline.home.layout import Home
from coach_pipeline.home.weights import share
from coach_runtime.storage import file_sha256
from tests.stored import RELEASE, unpack
from tests.support.helpers import coach, hashes_below

MEGABYTE = 10**6


def add_run(home, name, weights):
    first = home.all_runs("parts")[0].folder
    folder = shutil.copytree(first, first.with_name(name), symlinks=True)
    (folder / "large").unlink(missing_ok=True)
    (folder / "large").write_bytes(weights)
    share(folder, {"large": file_sha256(folder / "large")}, home.weights)
    return folder


def test_identical_files_take_space_once_and_a_damaged_one_is_not_spread(home):
    home, weights = unpack(RELEASE, home), os.urandom(20 * MEGABYTE)
    before = home_bytes(home)
    first, second = (add_run(home, name, weights) for name in ("0-a", "0-b"))
    assert (first / "large").samefile(second / "large")
    assert 20 * MEGABYTE < home_bytes(home) - before < 30 * MEGABYTE
    (first / "large").chmod(0o644)
    os.truncate(first / "large", MEGABYTE)
    assert (add_run(home, "0-c", weights) / "large").read_bytes() == weights
    full = home_bytes(home)
    freed = sum(clean(home, 1, with_cache=False, dry_run=False).values())
    assert abs(full - home_bytes(home) - freed) < 50_000
    assert not list(home.weights.iterdir())


def test_the_limit_takes_the_oldest_runs_and_never_a_version(home):
    home = unpack(RELEASE, home)
    older, newer = (add_run(home, name, os.urandom(20 * MEGABYTE)) for name in ("0-a", "0-b"))
    versions, settings = hashes_below(home.folder / "models"), home.folder / "coach.yaml"
    assert keep_within_limit(home) == []
    settings.write_text(f"max_gb: {(home_bytes(home) - MEGABYTE) / 1e9}")
    assert "Freed 0.02 GB" in keep_within_limit(home)[0]
    assert (older.exists(), newer.exists()) == (False, True)
    settings.write_text("max_gb: 0.000001")
    assert "over max_gb" in keep_within_limit(home)[-1]
    assert (newer.exists(), hashes_below(home.folder / "models")) == (False, versions)


def test_old_models_share_their_frozen_weights_and_all_still_load(owlvit_run, home, monkeypatch):
    monkeypatch.setattr(sharing, "_MIN_BYTES", 1)
    home, name = Home(owlvit_run.copy_to(home).home), "scratches"
    (last,) = home.all_runs(name)
    graph = onnx.load(last.folder / "model.onnx", load_external_data=False).graph
    outside = {one.name for one in graph.initializer if one.external_data}
    assert outside
    assert not [weight for weight in outside if "_head" in weight or "refiner" in weight]

    older = shutil.copytree(last.folder, last.folder.with_name("0-older"), symlinks=True)
    assert coach("models", "threshold", name, 0.9).exit_code == 0
    first, second = map(home.registry(name).path, (1, 2))
    assert (first / "model.onnx_data").samefile(older / "model.onnx_data")
    image = min(home.datasets.glob(f"{name}/valid/*.jpg"))
    assert (
        load_model(first).infer(image).to_coco() == load_model(last.folder).infer(image).to_coco()
    )
    out = home.folder.with_name("out")
    assert (
        coach("models", "export", name, "--version=1", "--precision=fp32", f"--out={out}").exit_code
        == 0
    )
    for folder in (second, last.folder):
        onnx.load(folder / "model.onnx")
    assert coach("models", "rollback", name).exit_code == 0
    onnx.load(first / "model.onnx")
