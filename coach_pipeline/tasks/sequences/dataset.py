"""Token pairs as JSON Lines: train.jsonl, valid.jsonl and an optional test.jsonl."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from coach_pipeline.contract.recipes.trm import IGNORED, PairSplits, TokenPair
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.index.names import SPLIT_NAMES
from coach_pipeline.datasets.text import decode_text
from coach_pipeline.reporting.summary import Summary, Value
from coach_runtime.models.trm_graph import TokenShape
from coach_runtime.storage import json_sha256

MAX_LENGTH, MAX_ID, MAX_FILE = 1024, 65_535, 256 * 2**20
_MAX_FAULTS = 20
_LAYOUT = "coach needs train.jsonl and valid.jsonl, with input_ids and target_ids on each line."


@dataclass(frozen=True)
class TokenPairs:
    """A dataset that has been read and checked. Get one from `validate`."""

    _splits: dict[str, list[TokenPair]]
    problems: Problems

    @classmethod
    def validate(cls, folder: str | os.PathLike[str]) -> Self:
        """Read a folder, or raise DatasetError with all that is wrong."""
        splits, problems = _read(Path(folder))
        problems.raise_errors()
        return cls(splits, problems)

    @cached_property
    def fingerprint(self) -> str:
        return json_sha256(
            {n: [(p.input_ids, p.target_ids) for p in pairs] for n, pairs in self._splits.items()}
        )

    def files(self) -> Sequence[Path]:
        return ()

    def write(self, path: Path) -> None:
        used = {name: self._splits[name] for name in ("train", "valid")}
        PairSplits(shape=self._shape, splits=used).write(path)

    def summary(self) -> Summary:
        counts: dict[str, Value] = {f"{n}_examples": len(p) for n, p in self._splits.items()}
        return Summary(counts | asdict(self._shape), warnings=list(map(str, self.problems)))

    @cached_property
    def _shape(self) -> TokenShape:
        pairs = [pair for split in self._splits.values() for pair in split]
        rows = [ids for pair in pairs for ids in (pair.input_ids, pair.target_ids)]
        return TokenShape(vocabulary_size=max(map(max, rows)) + 1, length=max(map(len, rows)))


def check(folder: Path) -> dict[str, Any]:
    """Return the result of `coach check`."""
    splits, problems = _read(folder)
    return {
        "ok": not problems.errors,
        "format": "token-pairs",
        "classes": [],
        "splits": {name: {"examples": len(pairs)} for name, pairs in splits.items()},
        "problems": [asdict(problem) for problem in problems],
    }


def read_lines(path: Path, keys: Sequence[str], problems: Problems) -> Iterator[dict[str, Any]]:
    """Yield each sound line's `line` number and `keys`, and report the faulty lines."""
    try:
        if path.stat().st_size > MAX_FILE:
            problems.error("too-large", path, "It is over 256 MB. Use fewer examples.")
            return
        # Not splitlines, which also breaks at characters that a JSON string may hold.
        lines = io.StringIO(decode_text(path.read_bytes()), newline=None)
    except OSError as error:
        problems.error("unreadable-annotations", path, f"{error.strerror}. Check the file.")
        return
    except UnicodeError:
        problems.error("broken-json", path, "This is not UTF-8 or UTF-16 text. Save it as UTF-8.")
        return
    faults = 0
    for number, line in enumerate(lines, start=1):
        if line.strip() and faults < _MAX_FAULTS:
            try:
                yield {"line": number, **_parse(line, keys)}
            except ValueError as error:
                faults += 1
                problems.error("bad-line", path, f"Line {number}: {error}. Fix or remove it.")


def _parse(line: str, keys: Sequence[str]) -> dict[str, list[int]]:
    try:
        fields = json.loads(line.lstrip("\ufeff"))  # Joined files keep each one's BOM.
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("this is not one JSON object")
    return {key: _ids(key, fields.get(key)) for key in keys}


def _ids(key: str, values: object) -> list[int]:
    if not isinstance(values, list) or not 1 <= len(values) <= MAX_LENGTH:
        raise ValueError(f"{key} must be a list of 1 to {MAX_LENGTH} ids")
    for value in values:
        is_id = type(value) in (int, float) and 0 <= value <= MAX_ID and value % 1 == 0
        if not (is_id or (key == "target_ids" and value == IGNORED)):
            raise ValueError(f"{key} holds {value!r:.40}, not a whole number from 0 to {MAX_ID}")
    if max(values) < 0:
        raise ValueError(f"every one of {key} is ignored")
    return list(map(int, values))


def _read(folder: Path) -> tuple[dict[str, list[TokenPair]], Problems]:
    problems = Problems()
    try:
        children = {child.name.lower(): child for child in sorted(folder.iterdir())}
    except OSError as error:
        problems.error("missing-dataset", folder, f"{error.strerror}. Give a folder: {_LAYOUT}")
        return {}, problems
    splits: dict[str, list[TokenPair]] = {}
    for split, names in SPLIT_NAMES.items():
        path = next(filter(None, (children.get(f"{name}.jsonl") for name in names)), None)
        before = len(problems)
        lines = read_lines(path, ("input_ids", "target_ids"), problems) if path else ()
        if pairs := [TokenPair(**fields) for fields in lines]:
            splits[split] = pairs
        elif split != "test" and len(problems) == before:
            where = path or folder / f"{split}.jsonl"
            problems.error("missing-split", where, f"It is missing or empty. {_LAYOUT}")
        if path and split != "train":
            trained_on = {tuple(pair.input_ids) for pair in splits.get("train", ())}
            if leaked := [pair.line for pair in pairs if tuple(pair.input_ids) in trained_on]:
                problems.warn(
                    "example-in-two-splits",
                    path,
                    f"{len(leaked)} input(s) are also in train, such as line {leaked[0]}, so "
                    "scores will be too high. Remove them from one split.",
                )
    return splits, problems
