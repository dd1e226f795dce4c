"""Finds what is unlike the good parts that it was shown."""

from functools import partial

from coach_pipeline.contract.recipes.patches import PatchParams
from coach_pipeline.recipes.base import Recipe, TrainerImage
from coach_pipeline.recipes.framing import choose_framing
from coach_pipeline.tasks.inspection.anomaly import ANOMALY
from coach_runtime.models.inspectors import AnomalyModel

Anomaly = RECIPE = Recipe(
    "anomaly",
    ANOMALY,
    PatchParams,
    TrainerImage("coach_trainer.recipes.anomaly:AnomalyTrainer"),
    AnomalyModel,
    revision=5,
    base_model="facebook/dinov2-small",
    has_untuned=False,
    choose_params=partial(choose_framing, {"fast": 196, "balanced": 392, "best": 784}),
)
