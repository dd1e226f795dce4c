"""Records the code of each built-in recipe's trainer at its revision: python -m tests.revisions

Results differ between CPUs, so the code that decides them is pinned in their place.
"""

import argparse
import ast
import hashlib
import io
import json
import tokenize
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.recipes.catalogue import BUILT_IN
from coach_pipeline.training import sources

RECORD = Path(__file__).with_suffix(".json")
ADVICE = """\
If a recipe's results may change, or you are unsure, raise `revision` in its
coach_pipeline/recipes/NAME.py. If its cached features change, raise their FORMAT_VERSION too.
Then run `python -m tests.revisions`, with `--same-results NAME...` for those that cannot change."""

Record = dict[str, Any]


def make_record(recipes: Mapping[str, AnyRecipe] = BUILT_IN) -> Record:
    """Return each recipe's revision, and a hash of each file that any of their trainers imports."""
    files = {name: code for one in recipes.values() for name, code in _code_of(one).items()}
    revisions = {name: recipe.revision for name, recipe in recipes.items()}
    return {"revisions": revisions, "files": dict(sorted(files.items()))}


def unrevised(record: Record, recipes: Mapping[str, AnyRecipe] = BUILT_IN) -> dict[str, list[str]]:
    """Return the changed files of each recipe whose revision has not been raised since."""
    found = {}
    for name, recipe in recipes.items():
        changed = [f for f, code in _code_of(recipe).items() if record["files"].get(f) != code]
        if changed and recipe.revision <= record["revisions"].get(name, 0):
            found[name] = sorted(changed)
    return found


def explain(changed: Mapping[str, list[str]]) -> str:
    lines = [
        f"{name} kept its revision, but not {', '.join(files)}" for name, files in changed.items()
    ]
    return "\n".join([*lines, ADVICE])


def write_record(same_results: Collection[str]) -> None:
    """Record today's code, or exit if a recipe's code has changed and nobody has said how."""
    changed = unrevised(json.loads(RECORD.read_text()))
    refused = {name: files for name, files in changed.items() if name not in same_results}
    if refused:
        raise SystemExit(explain(refused))
    RECORD.write_text(json.dumps(make_record(), indent=1) + "\n")


def _code_of(recipe: AnyRecipe) -> dict[str, str]:
    paths = sources.build_context()
    entry_point = recipe.image.entry_point.partition(":")[0]
    pending = [*_files_of("coach_trainer.__main__"), *_files_of(entry_point)]
    code: dict[str, str] = {}
    while pending:
        name = pending.pop()
        if name in paths and name not in code:
            code[name], imported = _read(paths[name].read_text())
            pending += [file for module in imported for file in _files_of(module)]
    return code


def _files_of(module: str) -> Iterator[str]:
    """Yield the files that importing the module may run."""
    parts = module.split(".")
    for end in range(1, len(parts) + 1):
        yield from ("/".join(parts[:end]) + ending for ending in (".py", "/__init__.py"))


@cache
def _read(text: str) -> tuple[str, list[str]]:
    """Return a hash of a module less its comments and docstrings, and the modules it imports."""
    # By lines, since a syntax tree's dump differs between Python's versions.
    lines = text.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column].rstrip()
    imported: list[str] = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            for row in range(node.lineno - 1, node.end_lineno or node.lineno):
                lines[row] = ""
        elif isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported += [f"{node.module}.{alias.name}" for alias in node.names]
    code = "\n".join(filter(None, lines))
    return hashlib.sha256(code.encode()).hexdigest()[:12], imported


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=ADVICE)
    parser.add_argument("--same-results", nargs="+", default=[], choices=list(BUILT_IN))
    write_record(parser.parse_args().same_results)
