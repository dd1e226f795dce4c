"""Serves a page's scripts and styles."""

from collections.abc import Callable
from pathlib import Path

from fastapi import HTTPException, Response

_HERE = Path(__file__).parent
_TYPES = {".js": "text/javascript", ".css": "text/css"}  # Windows's own list can have others.


def files_route(*folders: Path) -> Callable[[str], Response]:
    """Return a route for the files of the operator's page, and those in `folders`, by name."""
    paths = [path for one in (_HERE, _HERE.with_name("style"), *folders) for path in one.iterdir()]
    files = {path.name: path for path in paths if path.suffix in _TYPES}

    def file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        path = files[name]
        return Response(path.read_bytes(), 200, {"Cache-Control": "no-cache"}, _TYPES[path.suffix])

    return file
