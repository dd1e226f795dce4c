import gc
import json
import os
import shutil
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from huggingface_hub import constants as hub_constants
from hypothesis import HealthCheck, settings
from PIL import Image
from playwright.sync_api import expect

from benchmarks import peers
from coach_pipeline import SetupError
from coach_pipeline.datasets.sudoku import write_sudoku
from coach_pipeline.datasets.synthetic import write_synthetic_scratches
from coach_pipeline.defs.fleet import local, services
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.stages import precisions
from coach_pipeline.training import base_weights, podman
from coach_runtime.models.devices import find_gpus
from tests.support.helpers import ROOT, SHARED_DATA, train_in_process, write_settings
from tests.support.sharing import isolated_home, made_once

SLOWEST_FILES = """fleet sam3 installed whole_way unattended two_datasets accuracy damage
    processes compact benchmark exports inspectors promotion extending main_job stages podman
    assets running http"""

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
expect.set_options(timeout=60_000)


@cache
def lack(marker):
    """What this machine lacks for tests with the marker, if anything."""
    try:
        if marker == "podman":
            podman.require_working()
        if marker == "fleet":
            services.require_extra()
            for program in ("initdb", "redis-server"):
                local.find_program(program)
        for name in ("owlvit", "compact", "anomaly") if marker == "weights" else ():
            if not base_weights.find_fetched(hub_id := find_recipe(name).base_model):
                base_weights.fetch(hub_id)
    except SetupError as error:
        return str(error)
    return {
        "browser": not shutil.which("chromium") and "chromium is not installed",
        "registry": not shutil.which("docker-registry") and "docker-registry is not installed",
        "deploy": not all(map(shutil.which, ("nginx", "openssl", "systemd-analyze")))
        and "nginx, openssl or systemd is not installed",
        "peers": peers.missing(),
        "shared_data": not SHARED_DATA.is_dir() and f"{SHARED_DATA} is missing",
        "mounts": os.geteuid() != 0 and "only root can mount a disk",
        "gpu": not find_gpus() and "there is no GPU",
    }.get(marker)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that need `owlvit_run`'s container, and start the slowest files first."""
    for item in items:
        if "owlvit_run" in item.fixturenames:
            item.add_marker(pytest.mark.podman)
    rank = {f"test_{name}": place for place, name in enumerate(SLOWEST_FILES.split())}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


def pytest_collection_finish():
    """Spare the garbage collector the search through all that the tests have imported."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Keep a test from downloading, and from cached weights, unless its markers allow that."""
    with pytest.MonkeyPatch.context() as patch:
        if not (item.get_closest_marker("weights") or item.get_closest_marker("podman")):
            no_cache = str(ROOT / "tests/no-weights")
            for name in ("HF_HUB_OFFLINE", "PIP_NO_INDEX", "UV_OFFLINE"):
                patch.setenv(name, "1")
            patch.setenv("HF_HUB_CACHE", no_cache)
            patch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
            patch.setattr(hub_constants, "HF_HUB_CACHE", no_cache)
        return (yield)


def pytest_runtest_setup(item):
    for marker in item.iter_markers():
        if reason := lack(marker.name):
            if os.environ.get("CI") and marker.name != "gpu":
                pytest.fail(f"CI must run this test, but {reason}")
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def home(tmp_path):
    with isolated_home(tmp_path) as folder:
        yield folder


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
@made_once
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
@made_once
def small_owlvit(tmp_path_factory):
    from tests.support.small_models import save_small_owlvit

    return save_small_owlvit(tmp_path_factory.mktemp("owlvit"))


@pytest.fixture(scope="session")
def small_sam3(tmp_path_factory):
    from tests.support.small_models import save_small_sam3

    return save_small_sam3(tmp_path_factory.mktemp("sam3"))


@pytest.fixture(scope="session")
@made_once
def small_mobilenet(tmp_path_factory):
    from coach_trainer.small_models import save_small_mobilenet

    return save_small_mobilenet(tmp_path_factory.mktemp("mobilenet"))


@pytest.fixture(scope="session")
@made_once
def compact_run(tmp_path_factory, small_mobilenet):
    """The default model, from `coach train` with the local runner. It finds held-out defects.

    Its dataset, scratches, also has good parts. To change its home, use `copy_to`.
    """
    folder = tmp_path_factory.mktemp("compact")
    write_synthetic_scratches(folder / "scratches", train=16, valid=8, boldness=3, good=8)
    params = {
        "checkpoint": str(small_mobilenet),
        "image_size": 96,
        "num_epochs": 3,
        "epoch_size": 400,
        "time_limit": 0,
        "precisions": ["int8"],
    }

    def equally_fast(model, image):
        """Have fp32 chosen on every machine, and keep the int8 graph for its own tests."""
        shutil.copy(model.folder.path / "model.int8.onnx", folder)
        return 1.0

    with (
        isolated_home(folder) as home,
        mock.patch.object(precisions, "seconds_for_a_part", equally_fast),
    ):
        write_settings(home, runner="local", processes=1, params=params)
        return train_in_process(folder / "scratches")


@pytest.fixture(scope="session")
@made_once
def owlvit_run(tmp_path_factory, scratches, small_owlvit):
    """A small OWL-ViT, from `coach train` in podman: for text prompts and frozen weights."""
    params = {
        "checkpoint": str(small_owlvit),
        "image_size": 192,
        "lora_layers": 2,
        "int8_features": False,
        "num_epochs": 12,
        "learning_rate": 3e-3,
    }
    with isolated_home(tmp_path_factory.mktemp("owlvit")) as home:
        write_settings(home, model="owlvit", params=params)
        return train_in_process(scratches)


@pytest.fixture(params=["compact", pytest.param("owlvit", marks=pytest.mark.podman)])
def detector_run(request):
    """The run of a detector with fixed classes, and then of one that takes text."""
    return request.getfixturevalue(f"{request.param}_run")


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
