"""`marked/ok/` and `marked/nok/`: the images whose verdict an operator says is wrong.

`marks/` records who marked each, and when.
"""

import hashlib
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, get_args

from pydantic import AwareDatetime

from coach_runtime.storage import atomically, flush
from coach_runtime.stored import Stored

TrueVerdict = Literal["ok", "nok"]
UNKNOWN = "unknown"
HASH_DIGITS = 16
_MAX_NAME = 100
_ADDING = threading.Lock()


class MarkRecord(Stored):
    """`marks/HASH-VERDICT.json`."""

    by: str = UNKNOWN
    time: AwareDatetime | None = None


@dataclass(frozen=True)
class Mark:
    image: Path  # Named by the start of its SHA-256.
    verdict: TrueVerdict
    by: str
    time: datetime | None  # Earlier releases kept no record.

    @property
    def id(self) -> str:
        """It holds the verdict, so that nobody accepts a mark that changed after they saw it."""
        return f"{self.verdict}-{self.image.stem}"


@dataclass(frozen=True)
class Marks:
    """They lie outside the log's cap on images."""

    log_folder: Path

    def all(self) -> list[Mark]:
        return [
            self._read(image, verdict)
            for verdict in get_args(TrueVerdict)
            for image in sorted(self.log_folder.glob(f"marked/{verdict}/[!.]*"))
        ]

    def find(self, sha256: str) -> Mark | None:
        """Return the mark on the image with that hash."""
        for verdict in get_args(TrueVerdict):
            for image in self.log_folder.glob(f"marked/{verdict}/{sha256[:HASH_DIGITS]}.*"):
                return self._read(image, verdict)
        return None

    def remove(self, sha256: str) -> None:
        with _ADDING:
            if mark := self.find(sha256):
                mark.image.unlink()
                self._record_path(mark.image, mark.verdict).unlink(missing_ok=True)

    def add(self, image: bytes, suffix: str, verdict: TrueVerdict, by: str = UNKNOWN) -> None:
        """Store a mark, in place of any earlier one on that image. `by` says who made it."""
        folder = self.log_folder / "marked" / verdict
        path = folder / (hashlib.sha256(image).hexdigest()[:HASH_DIGITS] + suffix)
        opposite = folder.with_name("nok" if verdict == "ok" else "ok") / path.name
        # The name comes from the network, and is shown in a terminal.
        name = "".join(filter(str.isprintable, by[:_MAX_NAME])).strip() or UNKNOWN
        with _ADDING:
            # The record comes first, so that a kill leaves no mark without one.
            record = self._record_path(path, verdict)
            record.parent.mkdir(parents=True, exist_ok=True)
            MarkRecord(by=name, time=datetime.now(UTC)).write(record)
            folder.mkdir(parents=True, exist_ok=True)
            if opposite.exists():
                opposite.replace(path)
            else:
                with atomically(path) as partial:
                    partial.write_bytes(image)
            flush(folder)

    def _read(self, image: Path, verdict: TrueVerdict) -> Mark:
        record = MarkRecord.read_or_none(self._record_path(image, verdict)) or MarkRecord()
        return Mark(image, verdict, record.by, record.time)

    def _record_path(self, image: Path, verdict: TrueVerdict) -> Path:
        return self.log_folder / "marks" / f"{image.stem}-{verdict}.json"
