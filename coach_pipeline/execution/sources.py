"""The trainer's source files, in a checkout or in an installed wheel."""

from collections.abc import Iterator
from pathlib import Path

from coach_pipeline.contract.hashes import file_sha256, json_sha256

PACKAGE = Path(__file__).resolve().parents[1]
IMAGES = PACKAGE / "_images" if (PACKAGE / "_images").is_dir() else PACKAGE.parent / "images"


def files_below(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if path.is_file() and not any(p.startswith((".", "__pycache__")) for p in relative.parts):
            yield relative.as_posix(), path


def build_context() -> dict[str, Path]:
    """Each file that goes into the image's build, by its name there."""
    shared = {
        f"coach_pipeline/{package}/{name}": path
        for package in ("contract", "vision")
        for name, path in files_below(PACKAGE / package)
    }
    return dict(files_below(IMAGES)) | shared


def source_sha256(extension: Path | None = None) -> str:
    """Changes when the trainer does, or the code that another package's recipe adds to it."""
    files = [*build_context().items(), *(files_below(extension) if extension else ())]
    return json_sha256([(name, file_sha256(path)) for name, path in files])
