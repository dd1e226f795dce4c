"""One folder for the production line."""

import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from coach_pipeline.home.registry import Registry, Version
from coach_pipeline.outputs import check_output_folder, remove_partial_copies
from coach_pipeline.training import sources
from coach_runtime import files
from coach_runtime.errors import InputError, SettingsError, unknown_name
from coach_runtime.models.folder import ModelFolder, require_whole
from coach_runtime.models.golden import is_carried
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.loading import BUILT_IN
from coach_runtime.storage import atomically, file_sha256

_REQUIREMENTS = "requirements.txt"
# The files that a folder for images has beside the runtime, with their places in it.
_BESIDE = {
    "predict.py": "predict.py",
    "serve.py": "station/command.py",
    "Containerfile": "station/Containerfile",
    _REQUIREMENTS: f"station/{_REQUIREMENTS}",
}


def export_version(
    registry: Registry, number: int, out: Path, precision: str | None = None
) -> list[str]:
    """Write the folder, whole or not at all. Return the names in it."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in the way. Remove it, or give --out another folder.")
    check_output_folder(out, ())
    model = registry.open(number)
    require_whole(model.path, model.manifest.hashes)
    if precision and precision not in model.precisions:
        raise SettingsError(
            f"{model.path}: {unknown_name('precision', precision, model.precisions)}"
        )
    names = {files.MANIFEST, *model.manifest.hashes, files.VERSION, files.METRICS, files.PROFILE}
    names.update(filter(is_carried, model.record().get("hashes", ())))
    if precision:
        names -= {*files.GRAPHS.values(), files.ONNX_DATA}
    chosen = {name: model.path / name for name in names if (model.path / name).exists()}
    out = out.resolve()
    remove_partial_copies(out)
    with atomically(out) as partial:
        for name, path in (chosen | _runtime_files(model.manifest.recipe)).items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, partial / name)
        requirements = partial / _REQUIREMENTS
        if files.TOKENIZER in names and requirements.exists():
            requirements.write_text(f"{requirements.read_text()}tokenizers>=0.22,<2\n")
        record = Version.read(partial / files.VERSION)
        record.dataset = registry.folder.name
        record.write(partial / files.VERSION)
        if precision:
            _write_alone(model, precision, partial)
    return sorted(path.name for path in out.iterdir())


def _runtime_files(recipe: str) -> dict[str, Path]:
    """Return the code that coach itself runs the model with, by its place in the folder."""
    if recipe not in BUILT_IN:  # Another package's recipe needs that package.
        return {}
    code = sources.package_files("coach_runtime")
    beside = {name: code.pop(f"coach_runtime/{source}") for name, source in _BESIDE.items()}
    return code | beside if issubclass(BUILT_IN[recipe], ImageModel) else code


def _write_alone(model: ModelFolder, precision: str, folder: Path) -> None:
    """Write one graph, with only the weights that it uses."""
    import onnx

    name = files.GRAPHS[precision]
    manifest = model.manifest
    with TemporaryDirectory(dir=folder) as scratch:  # onnx refuses a data file with hard links.
        for own in {name, files.ONNX_DATA} & manifest.hashes.keys():
            shutil.copyfile(model.path / own, Path(scratch, own))
        graph = onnx.load(Path(scratch, name))
    with chdir(folder):  # onnx refuses a `location` that the working folder already has.
        onnx.save(graph, name, save_as_external_data=True, location=files.ONNX_DATA)
    weights = folder / files.ONNX_DATA
    weights.touch()
    shutil.copymode(folder / name, weights)  # onnx lets only its owner read it.
    held = dict.fromkeys((*manifest.hashes, files.ONNX_DATA))
    hashes = {name: file_sha256(folder / name) for name in held if (folder / name).exists()}
    manifest = replace(manifest, hashes=hashes)
    manifest.write(folder)
    record = Version.read(folder / files.VERSION)
    record.identity = manifest.identity
    record.hashes[files.MANIFEST] = file_sha256(folder / files.MANIFEST)
    record.write(folder / files.VERSION)
