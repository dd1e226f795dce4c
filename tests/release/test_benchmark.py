"""The benchmark's short mode, so that it cannot rot. Its figures mean nothing."""

import sys

import pytest

from benchmarks.bench import SHORT
from tests.support.helpers import ROOT, SHARED_DATA, read_json, run


@pytest.mark.podman
@pytest.mark.weights
@pytest.mark.shared_data
def test_the_short_mode_gives_a_row_for_each_part(tmp_path):
    command = [sys.executable, "-m", "benchmarks.bench", SHARED_DATA / "bccd", tmp_path, "--short"]
    done = run(*command, PYTHONPATH=ROOT)
    assert done.returncode == 0, done.stderr
    for part in SHORT.split():
        rows = read_json(tmp_path / f"{part}.json")
        assert rows
        assert all(f"| {row['work']} | {row['coach']} |" in done.stdout for row in rows)
    assert "0 failed, 0 unlike" in done.stdout
    assert "0 more often, 0 never" in done.stdout
