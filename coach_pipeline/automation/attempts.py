"""What each dataset was last run on, however that run was started."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from coach_pipeline.automation.contents import list_dataset
from coach_pipeline.contract.errors import CoachError
from coach_pipeline.contract.hashes import json_sha256
from coach_pipeline.contract.params import essential
from coach_pipeline.contract.stored import Stored
from coach_pipeline.datasets.index import cache
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.execution import base_weights, images
from coach_pipeline.execution.image_build import image_tag
from coach_pipeline.execution.runners import LocalRunner, uses_podman
from coach_pipeline.execution.sources import source_sha256
from coach_pipeline.home.layout import Home
from coach_pipeline.pipeline.project import Project
from coach_pipeline.runtime.devices import choose_device

_WORTH_A_RUN = {"model", "device", "processes", "memory", "promote", "class_margin", "score_floor"}
_WORTH_A_RUN |= {"goal", "goals", *DatasetOptions.model_fields}


class Attempt(Stored):
    id: str
    content: str
    # Known once the run has ended in a way that the same inputs would only repeat.
    inputs: dict[str, str] | None = None
    failure: str | None = None


def _path(home: Home, name: str) -> Path:
    return home.state(name) / "attempt.json"


def last_attempt(home: Home, name: str) -> Attempt | None:
    return cache.load(Attempt, _path(home, name))


def begin(home: Home, name: str, id_: str) -> None:
    content = list_dataset(home, name).content()
    home.state(name).mkdir(parents=True, exist_ok=True)
    Attempt(id=id_, content=str(content)).write(_path(home, name))


def end(project: Project, id_: str, failure: str | None = None) -> None:
    attempt = last_attempt(project.home, project.name)
    if attempt and attempt.id == id_:
        with suppress(CoachError):  # Settings that are wrong show for themselves.
            attempt.inputs, attempt.failure = Inputs().of(project), failure
            attempt.write(_path(project.home, project.name))


@dataclass
class Inputs:
    """All beside the data that a run depends on. Finding it fetches, builds and hashes nothing."""

    _images: dict[tuple[str, bool, str | None, str], str] = field(default_factory=dict)

    def of(self, project: Project) -> dict[str, str]:
        settings, params = project.settings, project.params()
        chosen = [
            settings.model_dump(include=_WORTH_A_RUN),
            essential(params.model_dump(mode="json")),
        ]
        # In a fleet, the schedule's machine has other images and downloads than the workers.
        by_name = project.home.fleet.is_dir()
        which = (settings.model, uses_podman(settings), settings.image, settings.device)
        if which not in self._images:
            self._images[which] = _image(project, by_name)
        return {
            "the settings": json_sha256(chosen),
            "the base weights": _weights(params.checkpoint or project.recipe.base_model, by_name),
            "the image": self._images[which],
        }


def _image(project: Project, by_name: bool) -> str:
    settings = project.settings
    if by_name:
        return settings.image or source_sha256(project.recipe.image.context)
    if not uses_podman(settings):
        return LocalRunner(project.recipe, project.context).digest
    reference = settings.image or image_tag(project.recipe, choose_device(settings.device).kind)
    with suppress(CoachError):
        return images.inspect(reference).id
    return reference


def _weights(source: str | None, by_name: bool) -> str:
    folder: Path | None = Path(source).expanduser() if source else None
    if source and folder and not (by_name or folder.exists()):
        with suppress(ValueError):  # Neither a path nor a hub id.
            folder = base_weights.find_fetched(source)
    if not (folder and folder.is_dir()):
        return str(source)
    stamps = [
        (p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in base_weights.base_files(folder)
    ]
    return json_sha256([source, stamps])
