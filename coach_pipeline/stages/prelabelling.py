"""The pre-labelling stage: first labels for new images, by a model, for a person to correct."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from coach_pipeline.contract.labels import LabelledImages, Split
from coach_pipeline.datasets.index.listing import find_images
from coach_pipeline.home.model_choice import prompted_model
from coach_pipeline.outputs import MODEL_LABELLED, check_output_file
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.reporting.summary import Summary
from coach_pipeline.stages.export import lineage_of
from coach_pipeline.stages.project import Project, unlabelled_folders
from coach_pipeline.stages.training import make_plan
from coach_pipeline.stages.untuned import export_untuned
from coach_pipeline.tasks.base import PredictRequest
from coach_pipeline.tasks.detection import prelabels
from coach_pipeline.training.device_queue import acquire_device
from coach_pipeline.training.run_folder import Run
from coach_runtime.errors import InputError, SettingsError
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import write_json

FILE_NAME = "prelabels.coco.json"


@dataclass(frozen=True)
class Prelabelled:
    path: Path
    images: int
    objects: int
    errors: list[str]


def marked_as_model_labelled(coco: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
    source = f"{manifest.recipe}, {manifest.weights_sha256!s:.12}"
    return coco | {"info": {"description": f"{MODEL_LABELLED} Check every box.", "model": source}}


def unlabelled_folder(dataset: Path) -> Path | None:
    """Return the dataset's folder of unlabelled images, if it has any."""
    for folder in unlabelled_folders(dataset):
        with suppress(InputError):
            return folder if find_images([folder]) else None
    return None


class _NoExamples:
    """Stands in for a dataset, to export a model that has been trained on none."""

    fingerprint = "none"

    def files(self) -> Iterable[Path]:
        return ()

    def write(self, path: Path) -> None:
        empty = Split(category_ids=[1], samples=[])
        LabelledImages(classes=["object"], splits={"train": empty, "valid": empty}).write(path)

    def summary(self) -> Summary:
        return Summary()


def prelabel(
    project: Project,
    images: Path,
    *,
    prompts: Sequence[str] = (),
    model_dir: Path | None = None,
    min_confidence: float | None = None,
    out: Path | None = None,
) -> Prelabelled:
    """Label images with the current model. Given prompts, or with none current, use the base."""
    out = _checked(project, out or project.home.folder / "prelabels" / project.name / FILE_NAME)
    asked = {prompt: prompt for prompt in prompts}
    if not (model_dir or asked) and project.registry.current.exists():
        model_dir = project.registry.current
    if not (model_dir or asked):
        asked = getattr(project.params(), "prompts", {})
        if not asked:
            raise SettingsError(
                f"{project.name} has no promoted model. Train one, or say what to find, with "
                "--prompt or under `params: prompts:` in coach.yaml."
            )
    context = project.context
    with acquire_device(context, f"pre-labelling for {project.name}", project.emit):
        if model_dir:
            folder = ModelFolder.open(model_dir)
        else:
            folder, threshold = zero_shot_model(project)
            min_confidence = threshold if min_confidence is None else min_confidence
        recipe = find_recipe(folder.manifest.recipe)
        model = recipe.model_type.open(folder, context.device, gpus=context.gpus)
        request = PredictRequest(
            [images], "coco", [*asked.values()], min_confidence, emit=project.emit
        )
        coco, errors = prelabels.prelabel(model, request, list(asked))
    write_json(out, marked_as_model_labelled(coco, folder.manifest))
    return Prelabelled(out, len(coco["images"]), len(coco["annotations"]), errors)


def _checked(project: Project, out: Path) -> Path:
    dataset = project.folder.resolve()
    home = project.home.folder.resolve()
    # The nearer of the two that holds it, since either can lie within the other.
    if next((path for path in out.resolve().parents if path in (dataset, home)), None) == dataset:
        raise InputError(f"{out} is inside the dataset, which coach never changes. Choose another.")
    out.parent.mkdir(parents=True, exist_ok=True)
    return check_output_file(out, ())


def zero_shot_model(project: Project) -> tuple[ModelFolder, float]:
    """Return the base weights as a model, and its threshold."""
    recipe, params = prompted_model(project.layers)
    context = project.context
    if not recipe.zero_shot:
        raise SettingsError(
            "Only a text-prompted detector can pre-label untuned. Set `model` to owlvit or sam3."
        )
    native = {k: v for k, v in recipe.zero_shot.params.items() if k not in params.model_fields_set}
    params = params.model_copy(update={**native, "prompts": {}, "precisions": []})
    plan = make_plan(recipe, _NoExamples(), context, params, project.emit).starting_from(None, None)
    unshared = replace(recipe, untuned_params=None)  # The gate's has a dataset's classes.
    active = project.activate(Run(Path(context.run_dir)), unshared)
    folder, exported = export_untuned(active, plan.job, plan.dataset.write)
    manifest = Manifest(
        recipe.name, exported.artifacts, {}, lineage_of(plan.job, []), exported.results
    )
    return ModelFolder(folder, manifest), recipe.zero_shot.threshold
