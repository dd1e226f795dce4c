"""Sorts whole images into classes, with a linear head on frozen patch features."""

from functools import partial

from coach_pipeline.contract.recipes.patches import PatchParams
from coach_pipeline.recipes.base import Recipe, TrainerImage
from coach_pipeline.recipes.framing import choose_framing
from coach_pipeline.tasks.inspection.classification import CLASSIFICATION
from coach_runtime.models.inspectors import ClassifierModel

Classifier = RECIPE = Recipe(
    "classifier",
    CLASSIFICATION,
    PatchParams,
    TrainerImage("coach_trainer.recipes.classifier:ClassifierTrainer"),
    ClassifierModel,
    revision=4,
    base_model="facebook/dinov2-small",
    has_untuned=False,
    choose_params=partial(choose_framing, {"fast": 210, "balanced": 350, "best": 644}),
)
