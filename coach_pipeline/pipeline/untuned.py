"""The model as it is before training, which the gate sets a tuned one against."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from coach_pipeline.contract import files
from coach_pipeline.contract.events import Listener, Notice
from coach_pipeline.contract.hashes import altered_files, json_sha256
from coach_pipeline.contract.job import Job
from coach_pipeline.contract.stored import Stored
from coach_pipeline.execution.base_weights import find_again
from coach_pipeline.execution.context import RunContext, cache_folder, training_device
from coach_pipeline.execution.execute import execute
from coach_pipeline.execution.run_folder import Run, work_key
from coach_pipeline.execution.runners import Runner, choose_runner
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.storage.locks import holding

_RECORD = "untuned.json"


class UntunedExport(Stored):
    artifacts: dict[str, str]
    results: dict[str, Any]


class Untuned:
    """Its place in the cache."""

    def __init__(
        self, recipe: AnyRecipe, like: Job, context: RunContext, use: str = "gate"
    ) -> None:
        self._recipe, self._like, self._context = recipe, like, context
        key: object = work_key(like)
        if recipe.untuned_params is not None:
            shape = [like.params.get(name) for name in recipe.untuned_params]
            trainer = like.trainer_key or like.image_digest
            key = [use, like.recipe, like.base and like.base.sha256, trainer, shape]
        self.folder = cache_folder(context) / files.UNTUNED / json_sha256(key)[:16]

    @property
    def is_cached(self) -> bool:
        return (self.folder / _RECORD).exists()

    def adopt(self, folder: Path, artifacts: dict[str, str]) -> None:
        """Take the files that a tuned model's export made beside its own."""
        with self._locked():
            for name in artifacts:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(folder / name, self.folder / name)
            UntunedExport(artifacts=artifacts, results={}).write(self.folder / _RECORD)

    def export(self, write_dataset: Callable[[Path], object], emit: Listener) -> UntunedExport:
        """Only if the cache lacks it."""
        with self._locked():
            kept = UntunedExport.read_or_none(self.folder / _RECORD)
            if kept and kept.artifacts and not altered_files(self.folder, kept.artifacts):
                return kept
            emit(Notice(message="Exporting the untuned model."))
            job, runner = export_job(self._recipe, self._like, self._context, emit)
            write_dataset(self.folder / files.DATASET)
            result = execute(
                job.model_copy(update={"untuned": True}), Run(self.folder), runner, emit
            )
            exported = UntunedExport(artifacts=result.artifacts, results=result.results or {})
            exported.write(self.folder / _RECORD)
            return exported

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # Another machine may be exporting this very model.
        with holding(self.folder / ".queue"), Run(self.folder).locked():
            yield


def export_job(
    recipe: AnyRecipe, trained: Job, context: RunContext, emit: Listener
) -> tuple[Job, Runner]:
    device = training_device(context)
    runner = choose_runner(recipe, context, device, emit)
    changes = {
        "steps": ["export"],
        "processes": 1,
        "cache_gb": context.cache_gb,
        "runner": runner.name,
        "image_digest": runner.digest,
        "device": device.kind,
        "device_reason": device.reason,
        "base": find_again(trained.base, emit),
    }
    return trained.model_copy(update=changes), runner
