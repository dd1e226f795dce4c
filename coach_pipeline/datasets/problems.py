"""What a check finds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coach_pipeline.contract.errors import DatasetError

_MOST_SHOWN = 10


@dataclass(frozen=True)
class Problem:
    severity: Literal["error", "warning"]
    code: str
    message: str  # The cause, then the fix.
    file: str

    def __str__(self) -> str:
        return self.message if self.file in self.message else f"{self.file}: {self.message}"


class Problems(list[Problem]):
    def error(self, code: str, file: Path | str, message: str) -> None:
        self.append(Problem("error", code, message, str(file)))

    def warn(self, code: str, file: Path | str, message: str) -> None:
        self.append(Problem("warning", code, message, str(file)))

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self if problem.severity == "error"]

    def raise_errors(self) -> None:
        if errors := self.errors:
            lines = [str(problem) for problem in errors[:_MOST_SHOWN]]
            if len(errors) > _MOST_SHOWN:
                lines.append(f"There are {len(errors)} errors in all; `coach check` lists them.")
            raise DatasetError("\n".join(lines))
