"""Base weights, against a stand-in for the hub on loopback."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from coach_pipeline import SetupError
from coach_pipeline.contract import sam2
from coach_pipeline.contract.events import ignore
from coach_pipeline.recipes.catalogue import BUILT_IN
from coach_pipeline.training import base_weights
from tests.support.helpers import BIN, run

TOKEN = "hf_thisMustStaySecret"


@pytest.mark.parametrize(
    ("status", "token", "advice"), [(401, "", "hf auth login"), (403, TOKEN, "token was refused")]
)
def test_the_gate_is_explained_and_the_token_goes_only_to_the_hub(tmp_path, status, token, advice):
    sent = []

    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            sent.append(self.headers.get("Authorization"))
            self.send_response(status)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("X-Error-Message", f"No entry for {sent[-1]}")
            self.end_headers()

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        places = {
            "HF_HOME": tmp_path,
            "HF_HUB_CACHE": tmp_path,
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        }
        done = run(
            BIN / "coach",
            "fetch-base",
            "sam3",
            "--json",
            HF_TOKEN=token,
            HF_HUB_OFFLINE=0,
            **places,
        )
        hub.shutdown()
    assert done.returncode == 1
    assert "Ask for access at https://huggingface.co/facebook/sam3" in done.stderr
    assert advice in done.stderr
    assert (f"Bearer {TOKEN}" in sent) == bool(token)
    assert TOKEN not in done.stdout + done.stderr


def test_a_folder_without_its_weights_names_the_file(tmp_path, small_sam3):
    base = shutil.copytree(small_sam3, tmp_path / "base")
    (base / "model.safetensors").rename(base / "sam3.pt")
    with pytest.raises(SetupError, match=r"there is no model\.safetensors"):
        base_weights.resolve(str(base))


@pytest.mark.weights
def test_a_hub_id_resolves_to_its_files():
    base = base_weights.resolve("google/owlvit-base-patch32")
    assert base.sha256 == base_weights.resolve(base.folder).sha256


def test_every_built_in_recipe_has_a_pinned_commit():
    bases = {recipe.base_model for recipe in BUILT_IN.values()} - {None}
    assert {*bases, sam2.HUB_ID} == {*base_weights.PINNED}


def test_a_run_finds_its_own_commit_whatever_is_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    old, new = "a" * 40, "b" * 40
    model = tmp_path / "models--acme--net"
    for commit in (old, new):
        (model / "snapshots" / commit).mkdir(parents=True)
        for name in ("config.json", "model.safetensors"):
            (model / "snapshots" / commit / name).write_text(commit)
    (model / "refs").mkdir()
    (model / "refs/main").write_text(new)
    then = base_weights.resolve(f"acme/net@{old}")
    assert (then.revision, base_weights.resolve("acme/net").revision) == (old, new)
    elsewhere = then.model_copy(update={"source": "acme/net", "folder": f"/gone/snapshots/{old}"})
    assert base_weights.find_again(elsewhere, ignore).folder == then.folder
    monkeypatch.setitem(base_weights.PINNED, "acme/net", old)
    assert base_weights.resolve("acme/net").sha256 == then.sha256
