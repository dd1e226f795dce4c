"""Opens a model's folder, and makes sure that it is whole."""

import os
from pathlib import Path

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import ModelError
from coach_pipeline.contract.hashes import altered_files
from coach_pipeline.contract.manifest import Manifest


def read_manifest(model_dir: str | os.PathLike[str]) -> Manifest:
    folder = Path(model_dir)
    if not (folder / files.MANIFEST).is_file():
        state = (
            "its training or export did not finish"
            if (folder / files.JOB).exists()
            else "it is not a model"
        )
        raise ModelError(
            f"{folder} has no {files.MANIFEST}: {state}. Give the folder of a finished run."
        )
    return Manifest.read(folder / files.MANIFEST)


def open_model(model_dir: str | os.PathLike[str], recipe: str) -> tuple[Path, Manifest]:
    folder = Path(model_dir).resolve()
    manifest = read_manifest(folder)
    if manifest.recipe != recipe:
        raise ModelError(
            f"{folder} holds a model of {manifest.recipe}, not {recipe}. Load it with that recipe."
        )
    # Without a faster graph, the model runs in fp32 and says so.
    absent = {name for name in files.VARIANTS.values() if not (folder / name).exists()}
    hashes = {name: h for name, h in manifest.runtime_hashes.items() if name not in absent}
    if altered := altered_files(folder, hashes):
        path = folder / altered[0]
        state = "is truncated or was changed" if path.exists() else "is missing"
        raise ModelError(f"{path} {state}. Copy the model's files again, or export it again.")
    return folder, manifest
