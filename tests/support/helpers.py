"""What several test files share."""

import contextlib
import io
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from click.testing import CliRunner
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.deployment import wait_until  # noqa: F401
from coach_pipeline import RunContext
from coach_pipeline.cli import main
from coach_pipeline.contract.events import ignore
from coach_pipeline.home.gate import GateRules
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.training.run_folder import Run
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import file_sha256

ROOT = Path(__file__).resolve().parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"
BIN = Path(sys.executable).parent
ANNOTATIONS = "_annotations.coco.json"
TINY_TRM = {"width": 16, "layers": 1, "latent_steps": 1, "recursions": 2, "batch_size": 16}


def run(*command, **environment):
    env = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(
        list(map(str, command)), env=env, capture_output=True, text=True, timeout=900
    )


def coach(*arguments):
    """The command line, in this process. A traceback fails the test."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def answer(*arguments):
    """Return the JSON result of a command that must succeed."""
    done = coach(*arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


@dataclass
class Trained:
    dataset: Path
    home: Path
    folder: Path
    result: dict
    progress: str

    @property
    def params(self):
        return read_json(self.folder / "job.json")["params"]

    @property
    def images(self):
        """The validation images that have labelled objects."""
        return sorted(self.dataset.glob("valid/*.jpg"))

    @property
    def fp32_ap(self):
        (choice,) = read_json(self.folder / "model.json")["precisions"].values()
        return choice["scores"]["fp32"]["ap"]

    def labelled_predictions(self):
        """Return the run's predictions on `images`."""
        ids = {image["id"] for image in read_json(self.dataset / "valid" / ANNOTATIONS)["images"]}
        predictions = read_json(self.folder / "predictions.json")
        return [one for one in predictions if one["image_id"] in ids]

    def copy_to(self, home):
        """Return the same run in a copy of its home, which a test may change."""
        shutil.copytree(self.home, home, symlinks=True)
        return replace(self, home=home, folder=home / self.folder.relative_to(self.home))


def train(dataset, home, environment=None, **settings):
    """Run `coach train` as a process of its own."""
    command = [BIN / "coach", "train", dataset, "--json"]
    command += [f"--set={name}={value}" for name, value in settings.items()]
    done = run(*command, COACH_HOME=home, DAGSTER_HOME="", **environment or {})
    return _trained(dataset, home, done.returncode, done)


def train_in_process(dataset):
    """Run `coach train` in COACH_HOME, with that home's settings."""
    done = coach("train", dataset, "--json")
    return _trained(dataset, Path(os.environ["COACH_HOME"]), done.exit_code, done)


def _trained(dataset, home, status, done):
    assert status in (0, 3), done.stderr
    result = json.loads(done.stdout)
    assert (status == 3) == (result["gate"] is not None and not result["promoted"])
    return Trained(dataset, home, Path(result["run_dir"]), result, done.stderr)


def read_json(path):
    return json.loads(path.read_bytes())


def write_settings(home, **settings):
    """Set these in the home's coach.yaml, and keep its others."""
    home.mkdir(exist_ok=True)
    path = home / "coach.yaml"
    earlier = read_json(path) if path.exists() else {}
    path.write_text(json.dumps(earlier | settings))


def edit_manifest(folder, **fields):
    """Change the fields as coach itself would, so that the model still loads."""
    Manifest.of(read_json(folder / "model.json") | fields).write(folder)


@contextmanager
def edit_labels(dataset, split="train"):
    path = dataset / split / ANNOTATIONS
    coco = read_json(path)
    yield coco
    path.write_text(json.dumps(coco))


def link_slice(source, folder, **counts):
    """A dataset of links to the first images of each split."""
    for split, count in counts.items():
        (folder / split).mkdir(parents=True)
        (folder / split / ANNOTATIONS).write_bytes((source / split / ANNOTATIONS).read_bytes())
        with edit_labels(folder, split) as coco:
            coco["images"] = coco["images"][:count]
            kept = {image["id"] for image in coco["images"]}
            coco["annotations"] = [a for a in coco["annotations"] if a["image_id"] in kept]
        for image in coco["images"]:
            (folder / split / image["file_name"]).symlink_to(source / split / image["file_name"])


def pycocotools_ap(coco, results, kind="bbox"):
    """AP and AP50, as a user would get them."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        numbered = [{**a, "id": n} for n, a in enumerate(coco["annotations"], start=1)]
        truth.dataset = {**coco, "annotations": numbered}
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(json.loads(json.dumps(results))), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return tuple(evaluation.stats[:2])


def containers(name):
    return run("podman", "ps", "--all", "--quiet", f"--filter=name={name}").stdout.split()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def activate(run_dir, **rules):
    """A run, ready for the pipeline's stages."""
    run, context = Run(run_dir), RunContext(run_dir, runner="local", device="cpu")
    recipe = find_recipe(run.job().recipe)
    return ActiveRun(run, recipe, context, GateRules(**rules), None, run_dir.name, ignore)


def hashes_below(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {str(path.relative_to(folder)): file_sha256(path) for path in files}
