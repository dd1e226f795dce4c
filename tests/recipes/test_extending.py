"""A recipe from another package, and images in a real registry on loopback."""

import dataclasses
import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from coach_pipeline import Epoch, ImageDataset, OwlVit, OwlVitParams, RunContext, Trainer
from coach_pipeline.contract.events import ignore
from coach_pipeline.defs.processes import free_port
from coach_pipeline.recipes import catalogue
from coach_pipeline.training import images
from coach_pipeline.training.images import build_folder
from tests.support.helpers import BIN, ROOT, coach, is_listening, read_json, run, train, wait_until


@pytest.mark.podman
def test_another_packages_task_and_recipe_get_the_assets_and_the_command_line(tmp_path, home):
    example = ROOT / "examples/sorter"
    site = tmp_path / "site"
    installed = run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, example)
    assert installed.returncode == 0, installed.stderr
    for split in ("train", "valid"):
        for name, colour in (("rusty", (170, 70, 20)), ("clean", (150, 160, 190))):
            (tmp_path / "parts" / split / name).mkdir(parents=True)
            for n in range(4):
                shade = tuple(c + 5 * n + 2 * (split == "valid") for c in colour)
                Image.new("RGB", (40, 30), shade).save(
                    tmp_path / "parts" / split / name / f"{n}.png"
                )

    trained = train(
        tmp_path / "parts", home, {"PYTHONPATH": site}, model="sorter", width=4, learning_rate=0.02
    )
    assert (trained.result["runner"], trained.result["metrics"]) == ("podman", {"accuracy": 1.0})
    assert read_json(trained.folder / "model.json")["lineage"]["params"]["width"] == 4
    found = run(
        BIN / "coach", "predict", trained.folder, tmp_path / "parts/valid/rusty", PYTHONPATH=site
    )
    assert trained.result["promoted"]
    scored = run(BIN / "coach", "evaluate", trained.folder, tmp_path / "parts", PYTHONPATH=site)
    assert "accuracy 1.000" in scored.stdout
    script = "import sys, coach_pipeline as c; print(type(c.load_model(sys.argv[1])).__name__)"
    assert (
        run(sys.executable, "-c", script, trained.folder, PYTHONPATH=site).stdout == "SorterModel\n"
    )
    lines = found.stdout.splitlines()
    assert [json.loads(line)["result"]["rusty"] > 0.5 for line in lines] == [True] * 4


def test_a_broken_package_fails_only_its_own_model(tmp_path, dataset):
    (tmp_path / "broken-1.dist-info").mkdir()
    (tmp_path / "broken-1.dist-info/METADATA").write_text("Name: broken\nVersion: 1\n")
    (tmp_path / "broken-1.dist-info/entry_points.txt").write_text(
        "[coach.recipes]\nbroken = absent:RECIPE\n"
    )
    refused = run(BIN / "coach", "train", dataset, "--model", "broken", PYTHONPATH=tmp_path)
    assert (refused.returncode, "The model broken does not load" in refused.stderr) == (1, True)
    assert (
        run(sys.executable, "-m", "coach_pipeline.definitions", PYTHONPATH=tmp_path).returncode == 0
    )


@pytest.fixture
def registry(tmp_path, monkeypatch):
    port = free_port()
    address = f"127.0.0.1:{port}"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "blobs")}}
    (tmp_path / "registry.yml").write_text(
        json.dumps({"version": 0.1, "storage": storage, "http": {"addr": address}})
    )
    (tmp_path / "registries.conf").write_text(
        f'[[registry]]\nlocation = "{address}"\ninsecure = true\n'
    )
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "registries.conf"))
    command = ["docker-registry", "serve", tmp_path / "registry.yml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            yield address, server
        finally:
            server.terminate()
    shutil.rmtree(tmp_path / "blobs", ignore_errors=True)


@pytest.mark.podman
def test_an_image_with_baked_weights_needs_no_others(small_owlvit, dataset, tmp_path, monkeypatch):
    base = shutil.copytree(small_owlvit, tmp_path / "base")
    recipe = dataclasses.replace(OwlVit, base_model=str(base))
    monkeypatch.setitem(catalogue.BUILT_IN, "owlvit", recipe)
    baked = coach("image", "build", "owlvit", "--bake").stdout.strip()
    digest = coach("image", "digest", "owlvit", "--bake").stdout.strip()
    shutil.rmtree(base)
    try:
        context, data = RunContext(tmp_path / "run", image=baked), ImageDataset.validate(dataset)
        events = Trainer().train(recipe, data, context, OwlVitParams(image_size=64))
        assert any(isinstance(event, Epoch) for event in events)
        assert read_json(tmp_path / "run/job.json")["image_digest"] == digest
    finally:
        run("podman", "rmi", "--no-prune", baked)


@pytest.mark.podman
@pytest.mark.registry
def test_a_pushed_image_is_pinned_and_pulled_once(registry, tmp_path, monkeypatch):
    """With a tiny image in the trainer's place, which takes minutes to compress."""
    address, server = registry
    (context := tmp_path / "tiny").mkdir()
    (context / "Containerfile").write_text(f"FROM scratch\nCOPY Containerfile /{server.pid}")
    build_folder(context, tag := f"localhost/coach-test-{server.pid}", ignore)
    monkeypatch.setattr(images, "image_tag", lambda *_: tag)
    pinned = coach("image", "push", "owlvit", f"{address}/coach:v1").stdout.strip()
    assert pinned.startswith(f"{address}/coach@sha256:")
    assert run("podman", "rmi", tag).returncode == 0
    try:
        for pulls in (True, False):
            events = []
            image = images.ensure(OwlVit, "cpu", pinned, events.append)
            assert (image.digest, bool(events)) == (pinned.partition("@")[2], pulls)
            server.terminate()
            server.wait()
    finally:
        run("podman", "rmi", pinned)
