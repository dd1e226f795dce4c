"""The benchmark's short mode, so that it cannot rot. Its figures mean nothing."""

import re
import shutil
import sys
from dataclasses import replace

import pytest

from benchmarks.bench import PARTS, SHORT
from benchmarks.headline import Result
from benchmarks.headline_tables import write_tables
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


def test_every_part_has_its_figures_in_the_manual():
    commands = re.findall(r'PARTS="?([\w -]+)', (ROOT / "docs/performance.md").read_text())
    assert {part for command in commands for part in command.split()} == set(PARTS)


def test_the_headline_replaces_its_two_tables_and_shows_the_weakest(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    readme = shutil.copy(ROOT / "README.md", tmp_path / "README.md")
    best = Result("Good parts", "a", "anomaly", True, 2, 1, 50, 20, 0.02, 0.05, 40, 0.1, 80)
    write_tables(tmp_path, [best, replace(best, dataset="b", escapes=0.4, promoted=False)])
    row = "| Good parts | 2, of which coach refuses 1 | 2% to 40% | 5% | 40 | 2 |"
    assert set(readme.read_text().splitlines()) - set(
        (ROOT / "README.md").read_text().splitlines()
    ) == {row}
    whole = (tmp_path / "docs/performance.md").read_text()
    assert "| `b` | `anomaly`, refused | 40.0% of 50 | 5.0% of 20 | 40 |" in whole
    assert "Sorted folders |" not in whole
