"""The trainer's source files, in a checkout or in an installed wheel, and hashes of them."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from coach_pipeline.contract.hashes import file_sha256, json_sha256
from coach_pipeline.recipes.base import AnyRecipe

PACKAGE = Path(__file__).resolve().parents[1]
IMAGES = PACKAGE / "_images" if (PACKAGE / "_images").is_dir() else PACKAGE.parent / "images"
# Two words or more, that start with a capital or hold a full stop.
_SENTENCE = re.compile(r"^[A-Z][a-z]+ [a-z]|[a-z][.?] [A-Z]|\w \S*[^\s.][.?]\s*$")
_TEXT_ARGUMENTS = ("message", "description", "help")


def files_below(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if path.is_file() and not any(p.startswith((".", "__pycache__")) for p in relative.parts):
            yield relative.as_posix(), path


def package_files(*packages: str) -> dict[str, Path]:
    return {
        f"coach_pipeline/{package}/{name}": path
        for package in packages
        for name, path in files_below(PACKAGE / package)
    }


def build_context() -> dict[str, Path]:
    """Each file that goes into the image's build, by its name there."""
    return dict(files_below(IMAGES)) | package_files("contract", "vision")


def source_sha256(extension: Path | None = None) -> str:
    """Changes with any byte of the image's sources, or of what another package adds to them."""
    files = [*build_context().items(), *(files_below(extension) if extension else ())]
    return json_sha256([(name, file_sha256(path)) for name, path in files])


def trainer_key(recipe: AnyRecipe, libraries: object = None) -> str:
    """Changes with the code that this recipe's trainer imports, but not with its prose.

    `libraries` gives their versions, where those are not the image's.
    """
    sources = build_context()
    own = dict(files_below(recipe.image.context)) if recipe.image.context else {}
    sources |= own
    entry_point = recipe.image.entry_point.partition(":")[0]
    pending, code = [*_files_of("coach_trainer.__main__"), *_files_of(entry_point), *own], {}
    while pending:
        if (name := pending.pop()) in sources and name not in code:
            is_python = name.endswith(".py")
            content = sources[name].read_bytes()
            code[name], imported = _read(content) if is_python else (file_sha256(sources[name]), ())
            pending += [file for module in imported for file in _files_of(module)]
    return json_sha256([code, libraries or file_sha256(IMAGES / "requirements" / "cuda.txt")])


def _files_of(module: str) -> Iterator[str]:
    """Those that importing it may run."""
    parts = module.split(".")
    for end in range(1, len(parts) + 1):
        yield from ("/".join(parts[:end]) + ending for ending in (".py", "/__init__.py"))


@cache
def _read(content: bytes) -> tuple[str, list[str]]:
    """A hash of a module's code, and the modules that it imports."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # The trainer will say what is wrong.
        return content.hex(), []
    imported: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported += [package + alias.name for alias in node.names]
    return json_sha256(ast.unparse(_WithoutProse().visit(tree))), imported


class _WithoutProse(ast.NodeTransformer):
    """Drops docstrings and messages. Parsing has dropped comments and layout."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise()

    def visit_keyword(self, node: ast.keyword) -> ast.AST | None:
        return None if node.arg in _TEXT_ARGUMENTS else self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        is_sentence = isinstance(node.value, str) and _SENTENCE.search(node.value)
        return ast.Constant("") if is_sentence else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        text = "".join(str(v.value) if isinstance(v, ast.Constant) else "x" for v in node.values)
        return ast.Constant("") if _SENTENCE.search(text) else node
