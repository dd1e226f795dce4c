"""What each dataset was last run on, however that run was started."""

from contextlib import suppress
from pathlib import Path

from coach_pipeline.contract.params import essential
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.home.gate import GateRules
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.project import Project
from coach_pipeline.training import base_weights
from coach_pipeline.training.sources import trainer_key
from coach_pipeline.triggers.contents import list_dataset
from coach_runtime.errors import CoachError
from coach_runtime.storage import json_sha256
from coach_runtime.stored import Stored

_WORTH_A_RUN = {"model", "runner", "device", "processes", "memory", "promote"}
_WORTH_A_RUN |= {*GateRules.model_fields, *DatasetOptions.model_fields} - {"compare"}


class Attempt(Stored):
    id: str
    content: str
    # Known once the run has ended in a way that the same inputs would only repeat.
    inputs: dict[str, str] | None = None
    failure: str | None = None


def _path(home: Home, name: str) -> Path:
    return home.state(name) / "attempt.json"


def last_attempt(home: Home, name: str) -> Attempt | None:
    return Attempt.read_or_none(_path(home, name))


def begin(home: Home, name: str, id_: str) -> None:
    content = list_dataset(home, name).content()
    home.state(name).mkdir(parents=True, exist_ok=True)
    Attempt(id=id_, content=str(content)).write(_path(home, name))


def end(project: Project, id_: str, failure: str | None = None) -> None:
    attempt = last_attempt(project.home, project.name)
    if attempt and attempt.id == id_:
        with suppress(CoachError):  # Settings that are wrong show for themselves.
            attempt.inputs = inputs_of(project)
            attempt.failure = failure
            attempt.write(_path(project.home, project.name))


def inputs_of(project: Project) -> dict[str, str]:
    """Return a key for each thing beside the data that a run depends on, fetching nothing."""
    settings = project.settings
    params = project.params()
    chosen = [settings.model_dump(include=_WORTH_A_RUN), essential(params.model_dump(mode="json"))]
    # In a fleet, the schedule's machine has other downloads than the workers.
    by_name = project.home.fleet.is_dir()
    return {
        "the settings": json_sha256(chosen),
        "the base weights": _weights(params.checkpoint or project.recipe.base_model, by_name),
        "the trainer": settings.image or trainer_key(project.recipe),
    }


def _weights(source: str | None, by_name: bool) -> str:
    if not source:
        return str(source)
    folder: Path | None = Path(source).expanduser()
    if folder and not (by_name or folder.exists()):
        with suppress(ValueError):  # Neither a path nor a hub id.
            folder = base_weights.find_fetched(source)
    if not (folder and folder.is_dir()):
        return source
    paths = base_weights.base_files(folder)
    return json_sha256([source, [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in paths]])
