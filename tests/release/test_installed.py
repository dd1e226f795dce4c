"""coach from a wheel and from a git URL, outside the checkout, doing what the manual says."""

import copy
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.deployment import Deployment
from benchmarks.line import Server
from coach_pipeline import load_model
from coach_pipeline.defs.processes import free_port
from coach_pipeline.home.exported_folder import export_version
from tests.stored import RELEASE, unpack
from tests.support import manual
from tests.support.helpers import BIN, ROOT, TINY_TRM, edit_manifest, read_json, run, wait_until

pytestmark = pytest.mark.podman
PACKAGES = ("coach_pipeline", "coach_runtime")


def as_options(**settings):
    return " ".join(f"--set {name}={value}" for name, value in settings.items())


ENOUGH_TO_LEARN = {"num_epochs": 3, "epoch_size": 200, "image_size": 160}
# Only how much work is done.
SMALLER = {
    "sudoku puzzles": "sudoku puzzles --train 300 --held-out 20",
    "trials 12": "trials 2",
    "num_epochs=30": "num_epochs=8",
    "--set preset=fast": as_options(**ENOUGH_TO_LEARN, processes=1),
    'preset="fast"': f"**{ENOUGH_TO_LEARN}",
}
# Outside the tutorial, the models are so small that the gate may refuse them.
GATED = re.compile(r"^coach (train|sweep|evaluate)\b", re.MULTILINE)
MAY_BE_REFUSED = 'may_be_refused() { "$@" || [ $? = 3 ]; }\n'


def succeed(*command):
    done = run(*command)
    assert done.returncode == 0, done.stderr


class Place:
    """An empty environment, and a folder to work in."""

    def __init__(self, folder):
        self.bin, self.work = folder / "venv/bin", folder / "work"
        self.work.mkdir()
        succeed(sys.executable, "-m", "venv", "--without-pip", folder / "venv")

    def in_folder(self, work):
        """Return the same environment, with a new folder to work in."""
        place = copy.copy(self)
        place.work = work
        work.mkdir()
        return place

    def install(self, *what):
        index = [f"--default-index={url}" for url in os.environ.get("PIP_INDEX_URL", "").split()]
        succeed(BIN / "uv", "pip", "install", "--python", self.bin / "python", *index, *what)

    def run(self, text, language="sh"):
        unwanted = ("PYTHON", "COACH_HOME", "DAGSTER_", "DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
        environment["PATH"] = f"{self.bin}:{environment['PATH']}"
        command = [self.bin / "python", "-c"] if language == "python" else ["sh", "-ec"]
        done = subprocess.run(
            [*command, text], cwd=self.work, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{text}\n{done.stderr}"
        return done.stdout

    def follow(self, examples):
        printed = ""
        for example in examples:
            text = example.text.replace("8000", str(free_port()))
            for whole, smaller in SMALLER.items():
                text = text.replace(whole, smaller)
            if example.language == "sh" and example.page != "tutorial":
                text = MAY_BE_REFUSED + re.sub(GATED, r"may_be_refused \g<0>", text)
            printed += self.run(text, example.language)
        return printed

    def installed(self):
        """The content of each of coach's files."""
        (packages,) = self.bin.parent.glob("lib/*/site-packages")
        paths = (p for name in PACKAGES for p in (packages / name).rglob("*") if p.is_file())
        return {p.relative_to(packages): p.read_bytes() for p in paths if p.suffix != ".pyc"}

    def start_home(self, params):
        self.run("coach init --model owlvit")
        with (self.work / "coach_home/coach.yaml").open("a") as settings:
            settings.writelines(f"  {name}: {value}\n" for name, value in params.items())


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files as they stand, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    ignored = shutil.ignore_patterns("__pycache__")
    for name in (*PACKAGES, "images"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Sample"]):
        succeed(*git, *command)
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, repository, scratches, small_owlvit):
    folder = tmp_path_factory.mktemp("wheel")
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository)
    (place := Place(folder)).install(*folder.glob("*.whl"))
    shutil.copytree(scratches, place.work / "line-2")
    shutil.copytree(scratches, place.work / "scratches")
    picture = min(scratches.glob("valid/*.jpg"))
    for name in ("part.jpg", "photos/next.jpg", "scratches/unlabeled/new.jpg"):
        (place.work / name).parent.mkdir(exist_ok=True)
        shutil.copy(picture, place.work / name)
    place.start_home(
        {"checkpoint": small_owlvit, "image_size": 192, "learning_rate": 0.003, "num_epochs": 8}
    )
    place.follow(manual.runnable("text-prompts"))  # The other pages need only what it makes.
    return place


@pytest.mark.parametrize("page", manual.ON_IMAGES[1:])
def test_the_wheel_follows_the_manual(wheel, page):
    assert manual.runnable(page)
    wheel.follow(manual.runnable(page))


@pytest.mark.weights
def test_the_wheel_follows_the_tutorial_and_the_librarys_first_example(wheel, tmp_path):
    work = tmp_path / "tutorial"
    place = wheel.in_folder(work)
    printed = place.follow(manual.runnable("tutorial"))
    assert re.search(r'"verdict": "nok".*"part_id": "A-1"', printed)
    assert ("Promoted. It is version 1." in printed, "darker" in printed) == (True, True)
    lines = (work / "verdicts.jsonl").read_text().splitlines()
    assert [json.loads(line)["verdict"] for line in lines] == ["nok", "ok"] * 15
    assert len(list(work.glob("coach_home/review/parts/1/images/*"))) == 10
    (trained,) = place.work.glob("coach_home/runs/parts/*/")
    shutil.copytree(trained, place.work / "runs/first", symlinks=True)  # So it trains nothing.
    example = manual.examples([ROOT / "docs/library.md"])[0]
    example.text = example.text.replace(
        '"runs/first"), params', '"runs/first", processes=1), params'
    )
    assert re.fullmatch(r"nok Found .*\n", place.follow([example]))


def test_the_wheel_follows_the_released_manual(wheel, tmp_path):
    """An example that today's manual has word for word is run as today's."""
    release = unpack(RELEASE, tmp_path / "stored").folder / "release"
    pages, today = sorted(release.rglob("*.md")), {example.text for example in manual.examples()}
    followed = ("README", "models", *manual.ON_IMAGES, *manual.ON_PUZZLES, "sweeps")
    runnable = [e for page in followed for e in manual.runnable(page, pages)]
    assert len(runnable) > 10
    shutil.rmtree(wheel.work / "scratches-v1")  # Both manuals export to it.
    wheel.follow(example for example in runnable if example.text not in today)
    assert manual.examples([release / "README.md"])[2].text in today  # It needs SAM 3.


def test_the_wheel_trained_once_in_podman_and_predicted(wheel):
    (job,) = wheel.work.glob("coach_home/runs/scratches/*/job.json")
    assert read_json(job)["runner"] == "podman"
    assert "next.jpg" in (wheel.work / "found.csv").read_text()
    script = "import coach_pipeline as c, importlib.util as u\n"
    script += "print(c.__file__, u.find_spec('torch'))"
    package, torch = wheel.run(script, "python").split()
    assert (wheel.bin.parent in Path(package).parents, torch) == (True, "None")
    assert all((Path(package).parents[1] / name / "py.typed").exists() for name in PACKAGES)
    assert wheel.run("coach image build owlvit").startswith("localhost/coach-owlvit:")


@pytest.fixture(scope="module")
def from_git(tmp_path_factory, repository):
    place = Place(tmp_path_factory.mktemp("git"))
    place.install("--requirements", repository / "pyproject.toml")
    pip = [sys.executable, "-m", "pip", "--python", place.bin / "python"]
    succeed(*pip, "install", f"git+{repository.as_uri()}")
    return place


def test_the_demo_trains_the_default_model_in_an_empty_folder(wheel, small_mobilenet, tmp_path):
    place = wheel.in_folder(tmp_path / "empty")
    few_steps = {"num_epochs": 1, "epoch_size": 16, "image_size": 96, "processes": 1}
    options = as_options(**few_steps, checkpoint=small_mobilenet, masks=False, promote=False)
    result = json.loads(place.run(f"coach demo --json {options}"))
    assert (result["model"], result["runner"]) == ("compact", "podman")
    assert load_model(result["run_dir"]).classes == ["scratch", "pit"]
    assert (Path(result["run_dir"]) / "report.html").exists()


def test_the_wheels_demo_and_library_find_their_work_done(wheel):
    (wheel.work / "coach_home/datasets/synthetic-scratches").symlink_to(wheel.work / "scratches")
    (folder,) = wheel.work.glob("coach_home/runs/scratches/*/")
    shutil.copytree(folder, wheel.work / "coach_home/runs/synthetic-scratches" / folder.name)
    result = json.loads(wheel.run("coach demo --json"))
    (served,) = result["served"]
    assert (result["promoted"], served["verdict"], served["model_version"]) == (True, "nok", 1)
    script = f"""if True:
        from coach_pipeline import *
        params = OwlVitParams(**{read_json(folder / "job.json")["params"]})
        data, context = ImageDataset.validate("scratches"), RunContext({str(folder)!r})
        print(*Trainer().train(OwlVit, data, context, params))
    """
    assert "already done" in wheel.run(script, "python")


def test_the_wheels_ui_shows_the_runs(wheel):
    with Deployment(wheel.work / "coach_home", wheel.work / "log", bin=wheel.bin) as ui:
        assert wait_until(lambda: ui.ask("{ assetNodes { id } }")["assetNodes"], 180)
        assert {one["status"] for one in ui.runs("scratches")} == {"SUCCESS"}


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    (place := Place(tmp_path_factory.mktemp("line"))).install(
        "onnxruntime", "numpy", "pillow", "tokenizers"
    )
    return place


@pytest.mark.parametrize("recipe", ["compact", "owlvit"])
def test_an_exported_tiled_model_runs_on_four_packages_and_agrees_with_coach(
    wheel, line, compact_run, home, recipe
):
    source = compact_run.copy_to(home).home if recipe == "compact" else wheel.work / "coach_home"
    model = line.work / recipe
    wheel.run(f"COACH_HOME={source} coach models export scratches --out {model}")
    edit_manifest(model, tiling={"size": 300, "overlap": 0.2})
    (model / "version.json").unlink()
    with Image.open(wheel.work / "part.jpg") as image:
        (exif := Image.Exif())[274] = 6  # Stored on its side.
        image.transpose(Image.Transpose.ROTATE_90).save(line.work / "turned.png", exif=exif)
        image.convert("L").convert("I").point(lambda v: v * 256).convert("I;16").save(
            line.work / "deep.png"
        )
    images = f"{line.work}/deep.png {line.work}/turned.png"
    ours = [
        json.loads(one)["detections"]
        for one in line.run(f"python {model}/predict.py {images}").splitlines()
    ]
    theirs = wheel.run(f"coach predict {model} {images} --device cpu --format jsonl").splitlines()
    assert ours[1]
    for found, expected in zip(
        ours, (json.loads(one)["detections"] for one in theirs), strict=True
    ):
        assert [one["score"] for one in found] == pytest.approx(
            [e["score"] for e in expected], abs=1e-3
        )
        for one, other in zip(found, expected, strict=True):
            left, top, right, bottom = one["box"]
            assert [left, top, right - left, bottom - top] == pytest.approx(other["bbox"], abs=0.1)


def test_an_exported_folder_serves_on_its_own_requirements(wheel, compact_run, home, tmp_path):
    model, place = tmp_path / "model", Place(tmp_path)
    compact_run.copy_to(home)
    wheel.run(f"COACH_HOME={home} coach models export scratches --out {model}")
    place.install("--requirements", model / "requirements.txt")
    command, photo = [place.bin / "python", model / "serve.py"], wheel.work / "part.jpg"
    with Server(tmp_path / "log", command=command, PYTHONPATH="") as server:
        answer = server.ask("/inspect?part_id=7", photo.read_bytes())[1]
    assert answer["score"] == pytest.approx(load_model(model).inspect(photo).score, abs=1e-3)
    traced = wheel.run(f"COACH_HOME={home} coach trace 7 --log {server.folder} --json")
    (part,) = json.loads(traced)["inspections"]
    assert (part["data"]["images"]["train"], part["put_live"]["action"]) == (24, "promote")


def test_an_exported_folder_of_any_recipe_has_load_model(line):
    script = """if True:
        import importlib.util, sys
        sys.path.insert(0, "{}")
        from coach_runtime import Detections, load_model
        print([importlib.util.find_spec(name) for name in ("pydantic", "pycocotools")])
        print(load_model("{}").infer([1] * 16))
    """
    stored = unpack(RELEASE, line.work / "home")
    export_version(stored.registry("puzzles"), 2, folder := line.work / "puzzles")
    expected = load_model(folder).infer([1] * 16)
    assert line.run(script.format(folder, folder), "python") == f"[None, None]\n{expected}\n"


def test_a_git_url_gives_the_wheels_files_and_sweeps(from_git, wheel):
    assert from_git.installed() == wheel.installed() != {}
    from_git.start_home(TINY_TRM | {"num_epochs": 12, "learning_rate": 0.01})
    for page in manual.ON_PUZZLES:
        from_git.follow(manual.runnable(page))
    assert len((from_git.work / "answers.jsonl").read_text().splitlines()) == 20
    assert len(list(from_git.work.glob("coach_home/runs/puzzles/*/training.json"))) == 2
