"""Each stored file is truncated and altered in turn, and no command may end in a traceback."""

import json
import os
import random
import re
import shutil
import subprocess
import sys

import pytest
from dagster import DagsterInstance

from coach_pipeline import TrainingError
from coach_pipeline.tasks.detection import report
from tests.support.helpers import coach, write_settings

NAME = "scratches"
SEED = os.environ.get("DAMAGE_SEED", "0")  # Another tries other damage.
WRONG = [None, -1, 0, 97, 8.12, 10**12, "", "junk", "../x", [], [[]], {}, {"a": None}, True]
OWLVITS_OWN = re.compile(r"cache/untuned/|(tokenizer|unrelated|model)\.json")


def truncate(content, chance):
    return content[: chance.randrange(len(content) * 9 // 10 + 1)]


def alter(content, chance):
    """One value of JSON, so that it still parses; or else some bytes."""
    try:
        document = holder = json.loads(content)
    except ValueError:
        start = chance.randrange(len(content) + 1)
        return content[:start] + chance.randbytes(8) + content[start + 8 :]
    while True:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and chance.random() < 0.8):
            holder[key] = chance.choice([wrong for wrong in WRONG if wrong != holder[key]])
            return json.dumps(document).encode()
        holder = holder[key]


def stored_files(home):
    """One of each kind."""
    places = ("runs", "models", "state", "cache/untuned", "cache/predictions", "cache/datasets")
    paths = [
        home / "coach.yaml",
        *(p for place in places for p in sorted((home / place).rglob("*"))),
    ]
    files = (p for p in paths if p.is_file() and not p.name.startswith(".") and p.suffix != ".lock")
    by_kind = {
        (p.relative_to(home).parts[:2], re.sub(r"^[0-9a-f]+\.", "", p.name)): p for p in files
    }
    return list(by_kind.values())


def copy_or_link(source, target):
    """Link weights, which are large, and which coach never changes in place."""
    is_weights = source.endswith((".pt", ".safetensors", ".onnx_data"))
    return os.link(source, target) if is_weights else shutil.copy2(source, target)


@pytest.fixture
def opened():
    """The paths that this process opens. An audit hook stays for good, so it is left idle."""
    paths = set()
    listening = [paths]
    sys.addaudithook(lambda event, args: event == "open" and [p.add(args[0]) for p in listening])
    yield paths
    listening.clear()


def test_no_damage_to_a_stored_file_gives_a_traceback(
    detector_run, home, tmp_path, monkeypatch, opened
):
    start_process = subprocess.Popen.__init__

    def no_trainer(process, args, *others, **options):
        if "coach_trainer" in args:
            raise TrainingError("It would start the trainer, which makes its files anew.")
        start_process(process, args, *others, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", no_trainer)
    # Dagster's log is kept in memory, since writing it would take most of the time.
    monkeypatch.setattr(DagsterInstance, "from_config", lambda _: DagsterInstance.ephemeral())
    monkeypatch.setattr(report, "_PREVIEW_SIDE", 80)  # The same is drawn, but sooner.
    scratches = detector_run.dataset
    image = detector_run.images[0]
    run = f"runs/{NAME}/{detector_run.folder.name}"
    whole = detector_run.copy_to(tmp_path / "whole").home
    write_settings(whole, runner="local", retries=0)
    for unread in ("cache/features", "dagster"):
        shutil.rmtree(whole / unread, ignore_errors=True)
    commands = [
        ["check", scratches],
        *(["runs", *words] for words in (["list"], ["show", NAME], ["compare", NAME, NAME])),
        ["report", NAME, "--json"],
        ["control", NAME, "pause"],
        *(["predict", home / folder, image] for folder in (run, f"models/{NAME}/current")),
        ["evaluate", home / f"models/{NAME}/current", scratches, "--set=unrelated_prompts="],
        ["prelabel", image.parent, "--model-dir", home / f"models/{NAME}/current"],
        ["drift", NAME, image],
        ["models", "list"],
        ["models", "export", NAME, "--out", home / "shipped"],
        ["models", "rollback", NAME],
        ["models", "promote", NAME, "--force"],
        ["train", scratches],
        ["clean", "--keep=0"],
    ]

    def restore():
        shutil.rmtree(home, ignore_errors=True)
        shutil.copytree(whole, home, symlinks=True, copy_function=copy_or_link)

    paths = stored_files(whole)
    is_owlvit = detector_run.result["model"] == "owlvit"
    if is_owlvit:  # The default model's turn covers the other files.
        paths = [path for path in paths if OWLVITS_OWN.search(str(path.relative_to(whole)))]
    tried = set()
    for number, command in enumerate(commands):
        restore()
        opened.clear()
        coach(*command)
        read = {os.path.realpath(path) for path in opened if not isinstance(path, int)}
        for place, path in enumerate(paths):
            damage = (truncate, alter)[(number + place) % 2]  # Commands take turns.
            if str(home / (name := path.relative_to(whole))) not in read:
                continue  # Then no damage to it can matter.
            restore()
            (home / name).unlink()
            chance = random.Random(f"{SEED} {command[:1]} {name.parts[0]} {name.name}")
            (home / name).write_bytes(damage(path.read_bytes(), chance))
            case = f"{damage.__name__} {name}, then {command[:2]}"
            try:
                done = coach(*command)
            except Exception as error:
                pytest.fail(f"{case}: {error!r}")
            # Dagster catches a step's own, and the command prints it.
            assert "Stack Trace" not in done.stderr, (case, done.stderr)
            assert done.exit_code == 0 or "Error: " in done.stderr or command[0] == "models", case
            tried.add(name)
    assert len(tried) > (5 if is_owlvit else 30)
