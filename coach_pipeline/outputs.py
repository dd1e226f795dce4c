"""Where a command may write what the user asked for. It never replaces what coach did not write."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from coach_runtime import files
from coach_runtime.errors import InputError
from coach_runtime.images.decoding import IMAGE_SUFFIXES
from coach_runtime.locations import home_folder
from coach_runtime.storage import PARTIAL_SUFFIX, remove

MODEL_LABELLED = "Model-labelled by coach."
_OWN_OUTPUT = re.compile(
    rb'^\{"file(_name)?": |^"file_name","label"|^"file","frame"|"output_ids": |How it was made|'
    + MODEL_LABELLED.encode()
)
_LABELS = re.compile(
    rb'"(annotations|categories|images|target_ids)"|<annotation|^\d+( [\d.e-]+){4}'
)
_SNIFFED = 1 << 14
_MODEL_FILES = {
    name for key, name in vars(files).items() if key.isupper() and isinstance(name, str)
}


def check_output_file(out: Path, sources: Iterable[Path]) -> Path:
    """The real path to write. `sources` are the files and folders that the command reads."""
    real, sources = out.resolve(), [source.resolve() for source in sources]
    if not real.parent.is_dir() or (real.exists() and not real.is_file()):
        raise InputError(f"Cannot write {out}. Give --out a file in a folder that exists.")
    is_beside_a_model = any((real.parent / name).exists() for name in (files.MANIFEST, files.JOB))
    if real in sources or real.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"{out} is an image, or one of the inputs. Give --out another file.")
    if _is_in_the_registry(real) or (is_beside_a_model and real.name in _MODEL_FILES):
        raise InputError(f"{out} belongs to a model. Give --out another file.")
    if real.exists() and (ends := _both_ends(real)) and not _OWN_OUTPUT.search(ends):
        is_kept = any(real.is_relative_to(folder) for folder in (*sources, home_folder().resolve()))
        is_labels = real.suffix in (".yaml", ".yml") or _LABELS.search(ends)
        if is_kept or is_labels or is_beside_a_model:
            raise InputError(f"{out} exists, and coach did not write it. Give --out another file.")
    remove_partial_copies(real)
    return real


def check_output_folder(folder: Path, sources: Sequence[Path], images: Sequence[Path] = ()) -> None:
    real, home = folder.resolve(), home_folder().resolve()
    if _is_in_the_registry(real):
        raise InputError(f"{folder} is inside the registry. Choose another folder.")
    is_inside = any(
        real.is_relative_to(path.resolve()) for path in (*sources, *home.glob("datasets/*"))
    )
    if is_inside or any(
        parent.resolve().is_relative_to(real) for parent in {i.parent for i in images}
    ):
        raise InputError(f"{folder} holds the images, or lies among them. Choose another folder.")


def remove_partial_copies(path: Path) -> None:
    """Those that a killed command left beside it."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*{PARTIAL_SUFFIX}"):
        writer = partial.name.split(".")[-2].partition("-")[0]
        if not Path("/proc", writer).exists():
            remove(partial)


def _is_in_the_registry(path: Path) -> bool:
    in_a_version = (
        p.parent.name == "versions" and (p / files.VERSION).exists() for p in path.parents
    )
    return path.is_relative_to(home_folder().resolve() / "models") or any(in_a_version)


def _both_ends(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(_SNIFFED)
        file.seek(max(os.fstat(file.fileno()).st_size - _SNIFFED, len(start)))
        return start + file.read()
