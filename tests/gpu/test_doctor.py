"""`coach doctor --gpu`, on a machine that has no GPU whatever nvidia-smi says."""

import json
import re
import tempfile
from pathlib import Path

import pytest

from coach_pipeline.doctor import checks, rehearsal
from coach_runtime.models.devices import VISIBLE, find_gpus
from tests.support.helpers import coach

pytestmark = pytest.mark.skipif(bool(find_gpus()), reason="this machine has a GPU")


@pytest.fixture
def doctor(home, two_cards, tmp_path, monkeypatch):
    home.mkdir()
    (home / "coach.yaml").write_text("runner: local\ngpus: '1'")
    monkeypatch.setattr(checks, "examine", lambda home: [])
    monkeypatch.setattr(rehearsal, "SMALL", {"trm": rehearsal.SMALL["trm"]})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def last_finding():
        done = coach("doctor", "--gpu", "--json")
        *passed, last = json.loads(done.stdout)["checks"]
        assert all(finding["status"] == "ok" for finding in passed)
        return done.exit_code, last["name"], last["message"]

    return last_finding


def test_it_does_not_pass_on_the_cpu(doctor, monkeypatch):
    monkeypatch.setenv(VISIBLE, "")
    status, stage, message = doctor()
    assert (status, stage, "hides every GPU. Unset it" in message) == (1, "gpu", True)


def test_a_trainer_that_sees_no_card_fails_training_and_leaves_its_log(doctor):
    status, stage, message = doctor()
    assert (status, stage) == (1, "trm train")
    assert "sees no GPU. " in message
    assert Path(re.findall(r"The whole log is (.*)", message)[0]).exists()
