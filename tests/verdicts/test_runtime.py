"""The stored models' way from an image to its verdict."""

import fcntl
import os
import weakref
from dataclasses import replace

import numpy as np
import pytest

from coach_runtime import OperatingPoint, Part, load_model, storage
from coach_runtime.models import detector
from coach_runtime.verdicts import results
from coach_runtime.verdicts.operating_point import AnomalyPrediction, score_of
from coach_runtime.verdicts.rules import Rules
from tests.stored import COMPACT, unpack


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack(COMPACT, tmp_path_factory.mktemp("runtime") / "home")


@pytest.fixture
def model(stored):
    (registry,) = stored.registries()
    return load_model(registry.current, "cpu")


def test_a_part_with_an_unreadable_view_never_passes(model, stored):
    images = sorted(stored.datasets.glob("*/valid/*.jpg"))
    by_verdict = {model.inspect(path).verdict: path for path in images}
    for verdict, expected in {"ok": ("error", "side"), "nok": ("nok", "top")}.items():
        result = model.inspect(Part("7", {"top": by_verdict[verdict], "side": b"torn"}))
        assert (result.part_id, result.verdict, result.view) == ("7", *expected)


def test_a_full_cache_of_prompts_still_serves_them(model, monkeypatch):
    monkeypatch.setattr(detector, "_KEPT_PROMPTS", 2)
    first, second = ([model.encode_prompts(None, 0.5, n) for n in (1, 2)] for _ in range(2))
    assert first == second


def test_a_model_that_is_dropped_frees_its_graph_at_once(stored):
    model = load_model(stored.registries()[0].current, "cpu")
    model.warm_up()
    graph = weakref.ref(model.backend())
    del model
    assert graph() is None


def test_an_edited_model_gains_no_version_with_other_thresholds(model):
    edited = type(model).open(replace(model.folder, is_edited=True), "cpu")
    assert model.version
    assert edited.with_manifest(model.folder.manifest).version is None


def test_an_anomalys_score_is_known_without_finding_its_regions(monkeypatch):
    monkeypatch.delattr(results, "components")
    prediction = AnomalyPrediction(0.9, np.ones((2, 2), np.float32), (100, 100))
    assert score_of(prediction, OperatingPoint({"nok": 0.5}, Rules(min_size=5))) == 0.9


def test_windows_is_asked_to_flush_only_files_that_are_open_for_writing(tmp_path, monkeypatch):
    modes = []

    def fsync(descriptor):
        modes.append(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE)

    monkeypatch.setattr(storage, "_IS_WINDOWS", True)
    monkeypatch.setattr(os, "fsync", fsync)
    with storage.atomically(tmp_path / "folder") as partial:
        partial.mkdir()
        (partial / "file").write_text("whole")
    assert modes == [os.O_RDWR]
    assert (tmp_path / "folder/file").read_text() == "whole"
