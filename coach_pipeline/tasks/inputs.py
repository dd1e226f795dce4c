"""The images that `coach predict` was given."""

import os
from pathlib import Path

from coach_pipeline.datasets.index.listing import find_images
from coach_pipeline.storage.outputs import check_output_folder
from coach_pipeline.tasks import drawings
from coach_pipeline.tasks.base import PredictRequest


def name_inputs(request: PredictRequest, root: Path | None = None) -> dict[Path, str]:
    """Each with its path below the folder that holds them all. Its drawing's place is checked."""
    paths = [Path(os.path.abspath(path)) for path in find_images(request.paths)]  # noqa: PTH100
    top = os.path.abspath(root or os.path.commonpath([path.parent for path in paths]))  # noqa: PTH100
    names = {path: path.relative_to(top).as_posix() for path in paths}
    if request.draw:
        check_output_folder(request.draw, request.paths, paths)
        for name in names.values():
            drawings.require_own_drawing(drawings.drawing_path(request.draw, name))
    return names
