"""Which of a dataset's models share their weights on disk."""

from contextlib import suppress

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import ModelError
from coach_pipeline.contract.manifest import MAY_BE_LINKED, Manifest
from coach_pipeline.home.layout import Home
from coach_pipeline.storage.sharing import forget_unused, share, unshare


def share_weights(home: Home, name: str) -> None:
    """The onnx package refuses a data file that has hard links. So the two models that people open
    with other tools keep a copy each: the current version, and the last run."""
    registry, runs = home.registry(name), [run.folder for run in home.all_runs(name)]
    own = {registry.current.resolve()}
    with suppress(ModelError):
        own |= {folder for folder in runs if folder.name == home.latest(name)}
    for folder in (*runs, *(registry.path(number).resolve() for number in registry.numbers())):
        with suppress(ModelError):
            if (manifest := Manifest.read(folder)).fields.get(MAY_BE_LINKED):
                hashes = dict(manifest.hashes)
                if folder in own:
                    hashes.pop(files.ONNX_DATA, None)
                    unshare(folder / files.ONNX_DATA)
                share(folder, hashes, home.weights)
    forget_unused(home.weights)
