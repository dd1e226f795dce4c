"""Which of a model's graphs runs."""

import logging
from collections.abc import Mapping
from pathlib import Path

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import SettingsError
from coach_pipeline.contract.manifest import Manifest, PrecisionChoice
from coach_pipeline.contract.params import unknown_name

GRAPHS = {"fp32": files.ONNX, **files.VARIANTS}


class Graphs:
    def __init__(
        self, folder: Path, manifest: Manifest, choices: Mapping[str, PrecisionChoice], wanted: str
    ) -> None:
        self._folder, self._choices, self._wanted = folder, choices, wanted
        listed = {precision for precision, name in GRAPHS.items() if name in manifest.hashes}
        self._held = {precision for precision in listed if (folder / GRAPHS[precision]).exists()}
        if wanted not in (known := {"auto", *self._held}):
            raise SettingsError(f"{folder}: {unknown_name('precision', wanted, known)}")

    def for_provider(self, provider: str) -> Path:
        """`auto` is what was scored and chosen on this provider, and fp32 on any other."""
        precision = self._wanted
        if precision == "auto":
            precision = self._choices[provider].chosen if provider in self._choices else "fp32"
        if precision not in self._held:
            missing = self._folder / GRAPHS[precision]
            logging.getLogger("coach").warning("Running in fp32, as %s is missing.", missing)
            precision = "fp32"
        return self._folder / GRAPHS[precision]


def precision_of(graph: Path) -> str:
    return next(precision for precision, name in GRAPHS.items() if name == graph.name)
