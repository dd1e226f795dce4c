"""The images that a dataset has not labelled yet."""

from pathlib import Path

from coach_pipeline.datasets.index.listing import find_images
from coach_pipeline.labelling.marks import MarkReview
from coach_pipeline.stages.prelabelling import unlabelled_folder
from coach_pipeline.stages.project import Project
from coach_runtime.station.log_history import kept_images
from coach_runtime.station.marks import Marks


def unlabelled_images(project: Project) -> dict[str, Path]:
    """By their paths below unlabeled/."""
    folder = unlabelled_folder(project.folder)
    return {p.relative_to(folder).as_posix(): p for p in find_images([folder])} if folder else {}


def marked_images(project: Project) -> list[Path]:
    return [mark.image for mark in Marks(project.home.inspections(project.name)).all()]


def waiting_images(project: Project) -> list[Path]:
    """Those of the marks that nobody has accepted or rejected."""
    return [mark.image for mark in MarkReview(project.home, project.name).waiting()]


def line_images(project: Project) -> list[Path]:
    """Those that the server has kept of the parts that it judged, the newest first."""
    return kept_images(project.home.inspections(project.name))
