"""`marked/ok/` and `marked/nok/`: the images whose verdict an operator has put right."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from coach_pipeline.contract.atomic import atomically, flush

TrueVerdict = Literal["ok", "nok"]


@dataclass(frozen=True)
class Mark:
    image: Path  # Named by the start of its SHA-256.
    verdict: TrueVerdict


@dataclass(frozen=True)
class Marks:
    """They lie outside the log's cap on images."""

    log_folder: Path

    def all(self) -> list[Mark]:
        return [
            Mark(image, verdict)
            for verdict in get_args(TrueVerdict)
            for image in sorted(self.log_folder.glob(f"marked/{verdict}/[!.]*"))
        ]

    def add(self, image: bytes, suffix: str, verdict: TrueVerdict) -> None:
        """It takes the place of any earlier mark on that image."""
        name = hashlib.sha256(image).hexdigest()[:16] + suffix
        (folder := self.log_folder / "marked" / verdict).mkdir(parents=True, exist_ok=True)
        if (other := folder.with_name("nok" if verdict == "ok" else "ok") / name).exists():
            other.replace(folder / name)
        else:
            with atomically(folder / name) as partial:
                partial.write_bytes(image)
        flush(folder)
