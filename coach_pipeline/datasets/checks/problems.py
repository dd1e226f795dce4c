"""What a check finds."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coach_pipeline.datasets.archive_paths import with_archive_paths
from coach_runtime.errors import DatasetError

_MAX_SHOWN = 10
MAX_PER_CODE = 1000


@dataclass(frozen=True)
class Problem:
    severity: Literal["error", "warning"]
    code: str
    message: str  # The cause, then the fix.
    file: str

    def __str__(self) -> str:
        return self.message if self.file in self.message else f"{self.file}: {self.message}"


class DatasetRefused(DatasetError):
    """With every problem, for a front end that can show more than the message."""

    def __init__(self, message: str, problems: "Problems") -> None:
        super().__init__(message)
        self.problems = problems


class Problems(list[Problem]):
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # By code, with those past MAX_PER_CODE.

    def error(self, code: str, file: Path | str, message: str) -> None:
        self._add("error", code, file, message)

    def warn(self, code: str, file: Path | str, message: str) -> None:
        self._add("warning", code, file, message)

    def _add(
        self, severity: Literal["error", "warning"], code: str, file: Path | str, message: str
    ) -> None:
        self.counts[code] += 1
        if self.counts[code] <= MAX_PER_CODE:
            self.append(Problem(severity, code, _printable(message), _printable(str(file))))

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self if problem.severity == "error"]

    def group(self) -> None:
        """Errors first, and each kind together."""
        order = list(self.counts)
        self.sort(key=lambda problem: (problem.severity, order.index(problem.code)))

    def raise_errors(self) -> None:
        if errors := self.errors:
            lines = [str(problem) for problem in errors[:_MAX_SHOWN]]
            if len(errors) > _MAX_SHOWN:
                total = sum(self.counts[code] for code in {problem.code for problem in errors})
                lines.append(f"There are {total} errors in all; `coach check` lists them.")
            raise DatasetRefused("\n".join(lines), self)


def _printable(text: str) -> str:
    """Name files as the user knows them. Escape what is not UTF-8, such as stray bytes."""
    return with_archive_paths(text).encode(errors="backslashreplace").decode()
