"""Runs a job's steps with a recipe's trainer half."""

from coach_trainer.job.session import RecipeTrainer, Session

__all__ = ["RecipeTrainer", "Session"]
