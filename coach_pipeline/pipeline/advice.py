"""What to know of a dataset before it is trained on, beside the faults in it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from coach_pipeline.datasets.corrections import LabelSet
from coach_pipeline.datasets.index.listing import UNLABELLED_FOLDERS, list_files
from coach_pipeline.datasets.index.tree import name_of, suffix_of, without_suffix
from coach_pipeline.home.settings import Settings
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.vision.images import IMAGE_SUFFIXES


def before_training(
    recipe: AnyRecipe,
    settings: Settings,
    facts: Mapping[str, Any],
    dataset: Path,
    added: Sequence[LabelSet],
) -> list[str]:
    """`facts` are those that `coach check` gives."""
    advice = _unused_corrections(dataset, added)
    if facts.get("has_masks") and not recipe.has_masks:
        advice.append(f"The labels have masks, but {recipe.name} will give none.")
    if facts.get("has_good_parts") is False and not settings.rules.as_fields():
        advice.append(
            "Every validation image has a label, so the rate of false rejects will not be known. "
            "Add good parts, in a folder named good, or say in `rules` what makes a part faulty."
        )
    return advice


def unlabelled_folders(dataset: Path) -> list[Path]:
    """One may lie below a folder that wraps the dataset."""
    folders = (*dataset.glob("*/"), *dataset.glob("*/*/"))
    return [folder for folder in folders if folder.name.lower() in UNLABELLED_FOLDERS]


def _unused_corrections(dataset: Path, added: Sequence[LabelSet]) -> list[str]:
    """Label files among the unlabelled images, unless they have been added since they changed."""
    advice = []
    for folder in unlabelled_folders(dataset):
        stamps = list_files(folder)
        stems = {without_suffix(name_of(f)) for f in stamps if suffix_of(f) in IMAGE_SUFFIXES}
        times = [
            s.added.time for s in added if Path(s.source).resolve().is_relative_to(folder.resolve())
        ]
        since = max(times).timestamp() * 1e9 if times else 0
        for file, (_, written, _) in sorted(stamps.items()):
            kind, name = suffix_of(file), name_of(file)
            is_labels = kind in (".json", ".xml") or (
                kind == ".txt" and without_suffix(name) in stems
            )
            if is_labels and written > since and not name.startswith("."):
                advice.append(
                    f"{folder / file} looks like labels, but nothing in {folder.name}/ is trained "
                    f"on. To use them, run: coach labels add NAME {folder}"
                )
                break
    return advice
