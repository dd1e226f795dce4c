import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coach_pipeline import DatasetError, TokenPairs
from coach_pipeline.contract.recipes.trm import PairSplits, is_exact
from coach_pipeline.datasets.sudoku import write_sudoku
from coach_pipeline.tasks.sequences import dataset
from tests.support.helpers import coach

GOOD = '{"input_ids": [1, 2], "target_ids": [3]}\n'
ids = st.lists(st.integers(0, 65_535), min_size=1, max_size=9)


def write(folder, train, valid='{"input_ids": [0], "target_ids": [0]}'):
    (folder / "train.jsonl").write_bytes(train if isinstance(train, bytes) else train.encode())
    (folder / "Validation.JSONL").write_text(valid)
    return folder


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@given(
    st.lists(st.tuples(ids, ids, st.text()), min_size=1, max_size=5),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
)
def test_pairs_are_read_however_they_were_saved(tmp_path, rows, encoding, newline):
    fields = [{"note": f"\u2028{n}", "target_ids": t, "input_ids": i} for i, t, n in rows]
    text = newline.join(json.dumps(line, ensure_ascii=False) for line in fields)
    TokenPairs.validate(write(tmp_path, text.encode(encoding))).write(tmp_path / "dataset.json")
    data = PairSplits.read(tmp_path / "dataset.json")
    assert [(p.input_ids, p.target_ids) for p in data.splits["train"]] == [r[:2] for r in rows]
    for _, target, _ in rows:
        assert data.shape.unpad(data.shape.pad([target])[0].tolist()) == target


@given(st.binary(max_size=20), st.integers(0, len(GOOD)))
def test_damage_is_read_or_reported_and_never_a_crash(tmp_path, noise, place):
    content = GOOD.encode()[:place] + noise + GOOD.encode()[place:]
    result = dataset.check(write(tmp_path, content))
    assert result["splits"]["train"]["examples"] if result["ok"] else result["problems"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[1, 2]", "not one JSON object"),
        ('{"input_ids": [1]}', "target_ids must be a list"),
        ('{"input_ids": [], "target_ids": [1]}', "input_ids must be a list of 1 to 1024"),
        (json.dumps({"input_ids": [1] * 1025, "target_ids": [1]}), "input_ids must be a list"),
        *(
            (f'{{"input_ids": [{value}], "target_ids": [1]}}', "not a whole number")
            for value in ("-100", "1.5", "true", '"1"', "[1]", "NaN", "65536")
        ),
        ('{"input_ids": [1], "target_ids": [-100]}', "is ignored"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(DatasetError, match=rf"train\.jsonl: Line 3: .*{cause}"):
        TokenPairs.validate(write(tmp_path, f"{GOOD}\n{line}"))


def test_check_reports_a_leak_and_an_empty_split(tmp_path):
    def codes():
        result = json.loads(coach("check", tmp_path, "--model=trm", "--json").stdout)
        return [problem["code"] for problem in result["problems"]]

    write(tmp_path, GOOD, valid=GOOD)
    assert codes() == ["example-in-two-splits"]
    write(tmp_path, GOOD, valid="\n")
    assert codes() == ["missing-split"]


def test_an_exact_match_skips_only_ignored_targets():
    assert is_exact([1, 2], [1, -100])
    assert not any(is_exact(answer, [1, -100]) for answer in ([2, 2], [1], [1, 2, 3]))


def is_solved(grid, size, high, wide):
    units = {}
    for cell, digit in enumerate(grid):
        row, column = divmod(cell, size)
        for unit in (("row", row), ("column", column), (row // high, column // wide)):
            units.setdefault(unit, set()).add(digit)
    return all(unit == set(range(1, size + 1)) for unit in units.values())


def test_each_puzzle_has_one_solution_and_the_splits_share_none(tmp_path):
    write_sudoku(tmp_path / "all", train=2000, held_out=300)
    splits = [lines_of(tmp_path / "all" / f"{name}.jsonl") for name in ("train", "valid", "test")]
    grids = [{tuple(line["target_ids"]) for line in split} for split in splits]
    every = set.union(*grids)
    assert len(every) == sum(map(len, grids)) == 288  # All the 4x4 grids that there are.
    assert all(is_solved(grid, 4, 2, 2) for grid in every)
    for line in splits[2]:
        clues = [(cell, digit) for cell, digit in enumerate(line["input_ids"]) if digit]
        fitting = [list(grid) for grid in every if all(grid[c] == d for c, d in clues)]
        assert fitting == [line["target_ids"]]


@pytest.mark.parametrize(("size", "box"), [(6, (2, 3)), (9, (3, 3))])
def test_the_command_makes_larger_grids_and_overwrites_nothing(tmp_path, size, box):
    command = ["sudoku", tmp_path / "new", f"--size={size}", "--train=1", "--held-out=1"]
    assert coach(*command).exit_code == 0
    assert is_solved(lines_of(tmp_path / "new/test.jsonl")[0]["target_ids"], size, *box)
    assert "train: 1 examples" in coach("check", tmp_path / "new").stdout
    assert "already exists" in coach(*command).stderr
