import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import HealthCheck, settings
from PIL import Image

from coach_pipeline import SetupError
from coach_pipeline.datasets.index import cache
from coach_pipeline.defs.fleet import servers, services
from coach_pipeline.home.layout import Home
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.tasks.detection.synthetic import write_synthetic_scratches
from coach_pipeline.tasks.sequences.sudoku import write_sudoku
from coach_pipeline.training import base_weights, podman
from coach_runtime.models.devices import find_gpus
from tests.support.helpers import SHARED_DATA, train

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def lack(marker):
    """What this machine lacks for tests with the marker, if anything."""
    try:
        if marker == "podman":
            podman.require_working()
        if marker == "fleet":
            services.require_extra()
            for program in ("initdb", "redis-server"):
                servers.find_program(program)
        for name in ("owlvit", "compact", "anomaly") if marker == "weights" else ():
            if not base_weights.find_fetched(hub_id := find_recipe(name).base_model):
                base_weights.fetch(hub_id)
    except SetupError as error:
        return str(error)
    return {
        "browser": not shutil.which("chromium") and "chromium is not installed",
        "registry": not shutil.which("docker-registry") and "docker-registry is not installed",
        "shared_data": not SHARED_DATA.is_dir() and f"{SHARED_DATA} is missing",
        "mounts": os.geteuid() != 0 and "only root can mount a disk",
        "gpu": not find_gpus() and "there is no GPU",
    }.get(marker)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file stays in one process, as do tests that share a trained model. Slow ones go first."""

    def group(item):
        name = item.path.stem.removeprefix("test_")
        return "owlvit_run" if "owlvit_run" in item.fixturenames and name != "gpu" else name

    slow = ["owlvit_run", "fleet", "sam3", "installed", "unattended", "accuracy", "processes"]
    slow += ["compact", "benchmark", "exports", "inspectors", "extending", "podman", "assets"]
    slow += ["running", "http"]
    items.sort(key=lambda item: slow.index(group(item)) if group(item) in slow else len(slow))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))


def pytest_runtest_setup(item):
    for marker in item.iter_markers():
        if reason := lack(marker.name):
            if os.environ.get("CI") and marker.name != "gpu":
                pytest.fail(f"CI must run this test, but {reason}")
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("COACH_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    monkeypatch.setattr(cache, "USER_CACHE", tmp_path / "cache")
    variables = ("COACH_WEBHOOK", services.POSTGRES, services.REDIS)
    for name in variables:
        monkeypatch.delenv(name, raising=False)
    yield tmp_path / "home"
    for name in variables:  # A command takes on those of a fleet that it finds.
        os.environ.pop(name, None)


@pytest.fixture
def webhook(monkeypatch):
    """The bodies that a server on loopback has been sent."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if "broken" in self.path else 204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("COACH_WEBHOOK", f"http://127.0.0.1:{server.server_port}/secret")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield calls
        server.shutdown()


@pytest.fixture(scope="session")
def scratches(tmp_path_factory):
    """Eight synthetic images, and the same in valid but for a pixel. Never change it."""
    folder = tmp_path_factory.mktemp("data") / "scratches"
    write_synthetic_scratches(folder, train=8, valid=0, boldness=3)
    shutil.copytree(folder / "train", folder / "valid", dirs_exist_ok=True)
    for path in folder.glob("valid/*.jpg"):
        image = Image.open(path)
        image.putpixel((0, 0), tuple(value ^ 1 for value in image.getpixel((0, 0))))
        image.save(path, "PNG")
    return folder


@pytest.fixture
def dataset(tmp_path):
    write_synthetic_scratches(tmp_path / "parts", train=3, valid=2)
    return tmp_path / "parts"


@pytest.fixture(scope="session")
def sudoku(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "sudoku"
    write_sudoku(folder, train=100, held_out=20)
    return folder


@pytest.fixture(scope="session")
def small_owlvit(tmp_path_factory):
    from tests.support.small_models import save_small_owlvit

    return save_small_owlvit(tmp_path_factory.mktemp("owlvit"))


@pytest.fixture(scope="session")
def small_sam3(tmp_path_factory):
    from tests.support.small_models import save_small_sam3

    return save_small_sam3(tmp_path_factory.mktemp("sam3"))


@pytest.fixture(scope="session")
def owlvit_run(tmp_path_factory, scratches, small_owlvit):
    """A small OWL-ViT, from `coach train` with the local runner."""
    settings = {
        "checkpoint": small_owlvit,
        "image_size": 192,
        "lora_layers": 2,
        "int8_features": False,
        "num_epochs": 12,
        "learning_rate": 3e-3,
    }
    home = tmp_path_factory.mktemp("home")
    Home(home).create("owlvit")
    return train(scratches, home, runner="local", **settings)


@pytest.fixture
def opened_graphs(monkeypatch):
    """The path of each graph that ONNX Runtime loads in this process."""
    import onnxruntime

    paths, real = [], onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda path, *a, **k: paths.append(path) or real(path, *a, **k),
    )
    return paths
