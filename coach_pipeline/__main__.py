"""`python -m coach_pipeline` is `coach`."""

from coach_pipeline.cli import main

if __name__ == "__main__":
    main(prog_name="coach")
