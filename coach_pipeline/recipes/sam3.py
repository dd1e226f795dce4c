"""SAM 3: boxes and masks from a text prompt. Its weights are gated, and it wants a GPU."""

from coach_pipeline.contract.recipes.sam3 import Sam3Params
from coach_pipeline.recipes.base import Recipe, TrainerImage, ZeroShot
from coach_pipeline.tasks.detection.task import DETECTION
from coach_runtime.models.prompted_detector import PromptedDetector

Sam3 = RECIPE = Recipe(
    "sam3",
    DETECTION,
    Sam3Params,
    TrainerImage("coach_trainer.recipes.sam3.model:recipe"),
    PromptedDetector,
    revision=1,
    base_model="facebook/sam3",
    untuned_params=(),
    zero_shot=ZeroShot({}, threshold=0.5),
)
