"""A snapshot of SAM 3 that another program fetched, without its LICENSE."""

import shutil

import huggingface_hub
import pytest

from coach_pipeline import ModelError
from coach_pipeline.contract.events import Warned, ignore
from coach_pipeline.contract.job import BaseWeights
from coach_pipeline.training import base_weights
from coach_pipeline.training.migrations import as_if_keyed
from coach_pipeline.training.run_folder import work_key
from coach_runtime.storage import file_sha256, json_sha256
from tests.stored import RELEASE, unpack


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    (folder := tmp_path / "0123abcd").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (folder / name).write_text(name)
    monkeypatch.setattr(base_weights, "find_fetched", lambda hub_id: folder)
    return folder


def test_a_missing_licence_is_fetched_and_its_arrival_changes_no_hash(snapshot, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    def download(hub_id, name, revision):
        (snapshot.with_name(revision) / name).write_text("Terms.")

    events = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    without = base_weights.resolve("facebook/sam3", events.append)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    whole = base_weights.resolve("facebook/sam3", events.append)
    assert [(type(e), "The LICENSE of" in e.message) for e in events] == [(Warned, True)]
    assert snapshot / "LICENSE" in base_weights.base_files(snapshot)
    assert whole.sha256 == without.sha256


@pytest.mark.parametrize("had_licence", [True, False])
def test_a_run_of_the_first_release_still_knows_its_weights(snapshot, home, had_licence):
    if had_licence:
        (snapshot / "LICENSE").write_text("Terms.")
    # That release hashed every file.
    sha256 = json_sha256([(path.name, file_sha256(path)) for path in sorted(snapshot.iterdir())])
    then = BaseWeights(source="facebook/sam3", folder=str(snapshot), sha256=sha256)
    (snapshot / "LICENSE").write_text("Terms.")

    now, stored = base_weights.find_again(then, ignore), unpack(RELEASE, home).all_runs("parts")[0]
    earlier, job = (stored.job().model_copy(update={"base": base}) for base in (then, now))
    assert work_key(as_if_keyed(earlier, job)) == work_key(as_if_keyed(job, job))
    shutil.copyfile(snapshot / "config.json", snapshot / "model.safetensors")
    with pytest.raises(ModelError, match="have changed since this run was trained"):
        base_weights.find_again(then, ignore)
