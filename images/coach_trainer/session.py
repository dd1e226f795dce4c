"""The names under which recipes in other packages may import `coach_trainer.job`."""

from coach_trainer.job.session import RecipeTrainer as Recipe
from coach_trainer.job.session import Session

__all__ = ["Recipe", "Session"]
