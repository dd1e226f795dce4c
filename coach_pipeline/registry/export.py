"""One folder for the production line."""

import shutil
from pathlib import Path

from coach_pipeline.contract import files
from coach_pipeline.contract.atomic import partial_path
from coach_pipeline.contract.errors import InputError, ModelError
from coach_pipeline.contract.hashes import altered_files
from coach_pipeline.registry.versions import RECORD, Registry
from coach_pipeline.runtime.model_folder import read_manifest

EXAMPLE = Path(__file__).with_name("standalone") / "predict.py"


def ship(registry: Registry, number: int, out: Path) -> list[str]:
    """The folder appears whole or not at all. Returns the names of its files."""
    registry.version(number)
    source = registry.path(number)
    manifest = read_manifest(source)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in the way. Remove it, or give --out another folder.")
    if registry.folder.parent.resolve() in out.resolve().parents:
        raise InputError(f"{out} is inside the registry. Give --out another folder.")
    if altered := altered_files(source, manifest.hashes):
        raise ModelError(f"{source / altered[0]} is missing or damaged. Choose another --version.")
    names = [files.MANIFEST, *manifest.hashes, RECORD, files.METRICS]
    chosen = {name: source / name for name in names if (source / name).exists()}
    if files.TOKENIZER in manifest.hashes:
        chosen[EXAMPLE.name] = EXAMPLE
    partial = partial_path(out := out.resolve())
    try:
        for name, path in chosen.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, partial / name)
        partial.replace(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return sorted(chosen)
