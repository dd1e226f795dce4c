import dataclasses
import errno
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from coach_pipeline import OwlVitParams
from coach_pipeline.contract.events import Warned
from coach_trainer.cache import ArrayStore
from coach_trainer.loop import Loop
from coach_trainer.precision import Int8Linears
from coach_trainer.recipes import owlvit
from tests.support.sessions import make_session
from tests.support.threads import overlapping

ARRAY = np.arange(500, dtype=np.float16).reshape(20, 25)
ENTRY_BYTES = 128 + ARRAY.nbytes + 4


def key(number):
    return f"{number:032x}"[::-1]


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@given(st.integers(0, ENTRY_BYTES - 1), st.integers(1, 255), st.booleans())
def test_an_entry_that_is_cut_or_changed_anywhere_is_not_believed(place, change, cut):
    with tempfile.TemporaryDirectory() as folder:
        store = ArrayStore(Path(folder), 10**6, pytest.fail)
        store.put(key(1), ARRAY)
        (path,) = files(Path(folder))
        content = bytearray(path.read_bytes())
        content[place] ^= change
        path.write_bytes(content[:place] if cut else content)
        assert store.get(key(1)) is None
        store.put(key(1), ARRAY)
        assert np.array_equal(store.get(key(1)), ARRAY)


def test_an_entry_under_anothers_name_is_not_believed(tmp_path):
    store = ArrayStore(tmp_path, 10**6, pytest.fail)
    store.put(key(1), ARRAY)
    store.put(key(2), ARRAY + 1)
    first, second = files(tmp_path)
    second.write_bytes(first.read_bytes())
    assert store.get(key(2)) is None


def test_the_cap_evicts_the_oldest_but_nothing_that_this_run_uses(tmp_path):
    earlier = ArrayStore(tmp_path, 10**6, pytest.fail)
    for number in range(4):
        earlier.put(key(number), ARRAY)
    for number, path in enumerate(files(tmp_path)):
        os.utime(path, (number, number))
    warnings = []
    store = ArrayStore(tmp_path, 4 * ENTRY_BYTES, warnings.append)

    def held():
        return [number for number in range(10) if store.get(key(number)) is not None]

    assert store.keep(key(0))
    store.put(key(4), ARRAY)
    assert (held(), warnings) == ([0, 2, 3, 4], [])
    for number in range(5, 10):
        store.put(key(number), ARRAY)
    assert held() == [0, 4, 5, 6]
    assert warnings == ["cache_gb is reached, so further features are computed at each epoch."]


def test_a_full_disk_is_a_warning(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    warnings = []
    ArrayStore(tmp_path, 10**6, warnings.append).put(key(1), ARRAY)
    assert "No space left" in warnings[0]
    assert not files(tmp_path)


def test_runs_that_write_the_same_entries_at_once_read_only_whole_ones(tmp_path):
    def work(_):
        store = ArrayStore(tmp_path, 10**6, pytest.fail)
        for number in [*range(10)] * 10:
            store.put(key(number), ARRAY + number)
            assert np.array_equal(store.get(key(number)), ARRAY + number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(files(tmp_path)) == 10


def test_threads_read_at_once(tmp_path):
    store = ArrayStore(tmp_path, 10**6, pytest.fail)
    store.put(key(1), ARRAY)
    assert all(np.array_equal(one, ARRAY) for one in overlapping(lambda: store.get(key(1))))


@pytest.fixture
def train(tmp_path, dataset, small_owlvit):
    """Returns how many views the frozen layers saw, the loss and the warnings."""

    def train(job=(), **params):
        events, counts = [], []
        params = OwlVitParams(**{"image_size": 96, "views": 2, "num_epochs": 3} | params)
        session = make_session(
            tmp_path / "run", params, base=small_owlvit, dataset=dataset, emit=events.append
        )
        recipe = owlvit.recipe(
            dataclasses.replace(session, job=session.job.model_copy(update=dict(job)))
        )
        frozen = recipe.model.frozen_features
        recipe.model.frozen_features = lambda images: counts.append(len(images)) or frozen(images)
        loss = Loop(recipe, tempfile.mkdtemp(dir=tmp_path)).train().final_loss
        return sum(counts), loss, [event for event in events if isinstance(event, Warned)]

    return train


def test_only_what_has_changed_is_computed_again(train, dataset, small_owlvit):
    every_view = 3 * 2 + 2
    assert [train()[0], train(learning_rate=0.01)[0]] == [every_view, 0]
    for change in ({"image_size": 64}, {"lora_layers": 2}, {"int8_features": False}):
        assert train(**change)[0] == every_view
    other_weights = make_session(dataset.parent / "other", OwlVitParams(), base=dataset).job.base
    assert train(job={"base": other_weights})[0] == every_view
    path = min(dataset.glob("train/*.jpg"))
    Image.open(path).rotate(180).save(path)
    assert train()[0] == 2


def test_past_the_cap_training_is_slower_and_the_same(train, tmp_path):
    cap = 100_000
    count, loss, warnings = train(job={"cache_gb": cap / 1e9})
    assert 0 < sum(path.stat().st_size for path in files(tmp_path / "cache")) <= cap
    assert count > 3 * 2 + 2
    assert len(warnings) == 1
    assert train()[1:] == (pytest.approx(loss, rel=1e-3), [])


def test_int8_layers_are_close_and_know_nothing_of_the_batch():
    if not Int8Linears.work_here():
        pytest.skip("this PyTorch has no int8 products")
    torch.manual_seed(0)
    layer, tokens = torch.nn.Linear(256, 64).requires_grad_(False), torch.randn(2, 9, 256)
    tokens[0] *= 100
    with Int8Linears():
        together, alone = layer(tokens), layer(tokens[1:])
    assert torch.equal(together[1:], alone)
    assert 0 < (alone - layer(tokens[1:])).norm() / alone.norm() < 0.02
