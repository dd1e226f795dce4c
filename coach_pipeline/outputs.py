"""Where a command may write what the user asked for. It never replaces what coach did not write."""

import glob
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import click

from coach_runtime import files
from coach_runtime.errors import InputError
from coach_runtime.images.decoding import IMAGE_SUFFIXES
from coach_runtime.locations import home_folder
from coach_runtime.storage import PARTIAL_SUFFIX, file_sha256, remove

MODEL_LABELLED = "Model-labelled by coach."
_MODEL_FILES = {
    name for key, name in vars(files).items() if key.isupper() and isinstance(name, str)
}


def check_output_file(out: Path, sources: Iterable[Path]) -> Path:
    """Return the real path to write. `sources` are the files and folders that the command reads.

    A file is replaced only if it is empty, model-labelled, or unchanged since a command wrote it.
    To tell that, the running command leaves the file's hash beside it when it ends.
    """
    real = out.resolve()
    if not real.parent.is_dir() or (out.exists() and not out.is_file()):
        raise InputError(f"Cannot write {out}. Give --out a file in a folder that exists.")
    if real in map(Path.resolve, sources) or real.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"{out} is an image, or one of the inputs. Give --out another file.")
    is_beside_a_model = any((real.parent / name).exists() for name in (files.MANIFEST, files.JOB))
    if _is_in_the_registry(real) or (is_beside_a_model and real.name in _MODEL_FILES):
        raise InputError(f"{out} belongs to a model. Give --out another file.")
    if real.exists() and not _is_replaceable(real):
        raise InputError(
            f"{out} exists, and coach did not write it or it has changed since. Remove it, or give "
            "--out another file."
        )
    remove_partial_copies(real)
    command = click.get_current_context(silent=True)
    if command and not real.is_relative_to(home_folder().resolve() / "prelabels"):
        _hash_file(real).write_text("")  # It stays empty if the command is killed.
        command.call_on_close(partial(_record_hash, real))
    return real


def check_output_folder(folder: Path, sources: Sequence[Path], images: Sequence[Path] = ()) -> None:
    real = folder.resolve()
    if _is_in_the_registry(real):
        raise InputError(f"{folder} is inside the registry. Choose another folder.")
    inputs = [*sources, *home_folder().glob("datasets/*")]
    is_inside = any(real.is_relative_to(path.resolve()) for path in inputs)
    parents = {image.parent for image in images}
    if is_inside or any(parent.resolve().is_relative_to(real) for parent in parents):
        raise InputError(f"{folder} holds the images, or lies among them. Choose another folder.")


def is_model_labelled(path: Path) -> bool:
    """Tell whether a file is pre-labels that no labelling tool has exported since."""
    return path.suffix == ".json" and MODEL_LABELLED.encode() in path.read_bytes()


def remove_partial_copies(path: Path) -> None:
    """Remove what a killed command left beside a path."""
    for copy in path.parent.glob(f".{glob.escape(path.name)}.*{PARTIAL_SUFFIX}"):
        writer = copy.name.split(".")[-2].partition("-")[0]
        if not Path("/proc", writer).exists():
            remove(copy)


def _is_in_the_registry(path: Path) -> bool:
    versions = (folder for folder in path.parents if folder.parent.name == "versions")
    is_in_a_version = any((folder / files.VERSION).exists() for folder in versions)
    return is_in_a_version or path.is_relative_to(home_folder().resolve() / "models")


def _is_replaceable(path: Path) -> bool:
    if not path.stat().st_size or is_model_labelled(path):
        return True
    return _hash_file(path).exists() and _hash_file(path).read_text() in ("", file_sha256(path))


def _hash_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.coach")


def _record_hash(path: Path) -> None:
    if path.exists():
        _hash_file(path).write_text(file_sha256(path))
    else:
        remove(_hash_file(path))
