"""The Tiny Recursive Model: token sequences in, token sequences out, trained from scratch."""

from coach_pipeline.contract.recipes.trm import TrmParams
from coach_pipeline.recipes.base import Recipe, TrainerImage
from coach_pipeline.tasks.sequences.task import SEQUENCES
from coach_runtime.models.trm import RecursiveModel

Trm = RECIPE = Recipe(
    "trm",
    SEQUENCES,
    TrmParams,
    TrainerImage("coach_trainer.recipes.trm.recipe:TrmRecipe"),
    RecursiveModel,
    revision=1,
)
