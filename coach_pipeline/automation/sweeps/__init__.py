"""Searches for good parameters. Optuna chooses and prunes; the caller runs each trial."""
