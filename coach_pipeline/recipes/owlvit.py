"""OWL-ViT: a small text-prompted detector with open weights, quick to tune on a CPU."""

from coach_pipeline.contract.recipes.owlvit import OwlVitParams
from coach_pipeline.recipes.base import Recipe, TrainerImage, ZeroShot
from coach_pipeline.tasks.detection.task import DETECTION
from coach_runtime.models.prompted_detector import PromptedDetector

OwlVit = RECIPE = Recipe(
    "owlvit",
    DETECTION,
    OwlVitParams,
    TrainerImage("coach_trainer.recipes.owlvit:recipe"),
    PromptedDetector,
    revision=1,
    base_model="google/owlvit-base-patch32",
    untuned_params=("image_size",),
    has_masks=False,
    zero_shot=ZeroShot({"image_size": 768}, threshold=0.1),
)
