"""The trainer's source files, in a checkout or in an installed wheel, and hashes of them."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from coach_pipeline.recipes.base import AnyRecipe, TrainerImage
from coach_pipeline.recipes.catalogue import BUILT_IN
from coach_runtime.storage import file_sha256, json_sha256

PACKAGE = Path(__file__).resolve().parents[1]
IMAGES = PACKAGE / "_images" if (PACKAGE / "_images").is_dir() else PACKAGE.parent / "images"


def files_below(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if path.is_file() and not any(p.startswith((".", "__pycache__")) for p in relative.parts):
            yield relative.as_posix(), path


def package_files(*folders: str) -> dict[str, Path]:
    """Return the files below each folder, such as `coach_pipeline/contract`, by their path."""
    return {
        f"{folder}/{name}": path
        for folder in folders
        for name, path in files_below(PACKAGE.parent / folder)
    }


def build_context() -> dict[str, Path]:
    """Return each file that goes into the image's build, by its name there."""
    shared = package_files("coach_pipeline/contract", "coach_runtime")
    needed = {name: path for name, path in shared.items() if "/station/" not in name}
    return dict(files_below(IMAGES)) | needed


def source_sha256(extension: Path | None = None) -> str:
    """Hash every byte of the image's sources, and of what another package adds to them."""
    files = [*build_context().items(), *(files_below(extension) if extension else ())]
    return json_sha256([(name, file_sha256(path)) for name, path in files])


def trainer_key(recipe: AnyRecipe, libraries: object = None) -> str:
    """Return a key that changes when the recipe's trainer may give other results.

    `libraries` gives their versions, where those are not the image's.
    """
    libraries = libraries or file_sha256(IMAGES / "requirements" / "cuda.txt")
    if recipe is BUILT_IN.get(recipe.name):
        return json_sha256([recipe.revision, libraries])
    # Nobody raises its revision when coach's loop changes, so every byte that it may run counts.
    code = [source_sha256(recipe.image.context), _installed_sha256(recipe.image)]
    return json_sha256([recipe.revision, libraries, recipe.image.entry_point, code])


def _installed_sha256(image: TrainerImage) -> str | None:
    """Return a hash of the package of a trainer that has no folder of its own, if it is here."""
    package = re.split("[.:]", image.entry_point)[0]
    if image.context or package == "coach_trainer":
        return None
    spec = find_spec(package)
    if spec and spec.submodule_search_locations:
        folders = map(Path, spec.submodule_search_locations)
        files = [file for folder in folders for file in files_below(folder)]
        return json_sha256([(name, file_sha256(path)) for name, path in files])
    return file_sha256(Path(spec.origin)) if spec and spec.origin else None
