"""A dataset of train/CLASS/*.png and valid/CLASS/*.png, as thumbnails."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from coach_pipeline import DatasetError, InputError, Summary


def read_thumbnail(path: Path) -> Any:
    """Pixels of shape (3, 16, 16)."""
    try:
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB").resize((16, 16))) / 255 - 0.5
            return pixels.transpose(2, 0, 1).tolist()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}. Replace it.") from error


class ClassFolders:
    def __init__(self, folder: Path) -> None:
        classes = sorted(path.name for path in folder.glob("train/*/"))
        self.data: dict[str, Any] = {"classes": classes}
        for split in ("train", "valid"):
            self.data[split] = [
                {"name": f"{name}/{path.name}", "label": label, "pixels": read_thumbnail(path)}
                for label, name in enumerate(classes)
                for path in sorted((folder / split / name).glob("*.png"))
            ]
            if not self.data[split]:
                raise DatasetError(f"{folder} has no {split}/CLASS/*.png. Add some images.")
        self.fingerprint = hashlib.sha256(json.dumps(self.data).encode()).hexdigest()

    def files(self) -> list[Path]:
        return []  # The thumbnails are in dataset.json, so the container needs no other file.

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(self.data))

    def summary(self) -> Summary:
        return Summary({name: len(items) for name, items in self.data.items()})
