"""Pictures of results, as files."""

from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image

from coach_runtime.errors import InputError
from coach_runtime.images.drawing import contact_sheet, shrunk
from coach_runtime.storage import atomically

_MAX_SIDE, _SHEET_SIDE = 1600, 320
_COMMENT = b"Drawn by coach"


def drawing_path(folder: Path, name: str) -> Path:
    return folder / (name if name.endswith(".jpg") else f"{name}.jpg")


def require_own_drawing(path: Path) -> None:
    """Only what coach drew may be replaced."""
    if path.exists():
        with path.open("rb") as file:
            if _COMMENT not in file.read(1024):
                raise InputError(f"{path} would be overwritten. Give --draw an empty folder.")


def write_drawing(
    picture: Image.Image, draw: Callable[[Image.Image], Image.Image], path: Path
) -> None:
    """At the image's own size, unless its captions would then be lost in it."""
    if max(picture.size) > _MAX_SIDE:
        picture, _ = shrunk(picture, _MAX_SIDE)
    save_picture(draw(picture), path, quality=90)


def save_sheet(pictures: Iterable[Image.Image], path: Path) -> None:
    require_own_drawing(path)
    small = [shrunk(picture, _SHEET_SIDE)[0] for picture in pictures]
    save_picture(contact_sheet(small, columns=5, side=_SHEET_SIDE), path, quality=90)


def save_picture(picture: Image.Image, path: Path, quality: int) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomically(path) as partial:
        picture.save(partial, "JPEG", quality=quality, comment=_COMMENT)
    return path
