"""OWL-ViT: a small text-prompted detector with open weights, quick to tune on a CPU."""

from coach_pipeline.contract.recipes.owlvit import OwlVitParams
from coach_pipeline.execution.protocols import TrainerImage
from coach_pipeline.recipes.detector import DetectorRecipe

OwlVit = DetectorRecipe(
    name="owlvit",
    params_type=OwlVitParams,
    image=TrainerImage("coach_trainer.recipes.owlvit:recipe"),
    base_model="google/owlvit-base-patch32",
    zero_shot_params={"image_size": 768},
    zero_shot_threshold=0.1,
)
