import os

import pytest

from coach_pipeline.training import device_queue
from coach_runtime.models.devices import PCI_ORDER, VISIBLE

_TWO_CARDS = """case $1 in
  -L) echo "GPU 0: Old (UUID: GPU-aaaa)"; echo "GPU 1: New (UUID: GPU-bbbb)" ;;
  *compute_cap) echo 7.0; echo 8.6 ;;
  *driver_version) echo 580.65.06; echo 580.65.06 ;;
esac"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script first on the PATH."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)

    def write(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return write


@pytest.fixture
def two_cards(program, tmp_path, monkeypatch):
    """nvidia-smi lists them. The first is too old for CUDA 13."""
    program("nvidia-smi", _TWO_CARDS)
    monkeypatch.setattr(device_queue, "QUEUE", tmp_path / "queue")
    for name in (VISIBLE, *PCI_ORDER):
        monkeypatch.setenv(name, "")  # So that it is restored, whatever the test sets.
        monkeypatch.delenv(name)
