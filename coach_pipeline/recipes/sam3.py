"""SAM 3: boxes and masks from a text prompt. Its weights are gated, and it wants a GPU."""

from coach_pipeline.contract.recipes.sam3 import Sam3Params
from coach_pipeline.execution.protocols import TrainerImage
from coach_pipeline.recipes.detector import DetectorRecipe

Sam3 = DetectorRecipe(
    name="sam3",
    params_type=Sam3Params,
    image=TrainerImage("coach_trainer.recipes.sam3.model:recipe"),
    base_model="facebook/sam3",
)
