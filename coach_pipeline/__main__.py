"""`python -m coach_pipeline` is `coach`."""

from coach_pipeline.cli import main

main(prog_name="coach")
