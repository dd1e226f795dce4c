"""A task: one kind of problem, with its datasets, predictions, metrics and report sections."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TextIO, cast

import numpy as np
from typing_extensions import TypeVar

from coach_pipeline.contract.events import Listener, ignore
from coach_pipeline.contract.labels import Split
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.index.listing import find_images
from coach_pipeline.datasets.index.names import SPLIT_NAMES
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.reporting.page import Gallery, Sections
from coach_pipeline.reporting.summary import Parity, Summary, Value
from coach_pipeline.tasks.labelled_parts import FramesOf, Verdicts, measure_frames
from coach_pipeline.tasks.options import EvaluationOptions
from coach_pipeline.tasks.rules.settings import RuleSettings
from coach_pipeline.tasks.scores import Estimate, Objection, Scores
from coach_runtime import files
from coach_runtime.errors import InputError, SettingsError
from coach_runtime.models.manifest import Manifest
from coach_runtime.models.model import Model
from coach_runtime.storage import json_sha256, read_json

TOLERANCE = 1e-3  # Between the outputs of PyTorch and of ONNX Runtime.

ModelT = TypeVar("ModelT", bound=Model, default=Any)
SplitT = TypeVar("SplitT", default=Any)  # One value of what `read_splits` returns.
PredictionsT = TypeVar("PredictionsT", default=Any)  # Anything that JSON can hold.


class Dataset(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes when, and only when, the content does."""

    def files(self) -> Iterable[Path]:
        """Return the real paths that the trainer reads, beside what `write` gives it."""

    def write(self, path: Path) -> None:
        """Write the run's dataset.json, in a form that the recipe's trainer half reads."""

    def summary(self) -> Summary: ...


def problems_of(dataset: Dataset) -> Problems | None:
    """Return the dataset's warnings, if it is of a kind that lists them."""
    problems = getattr(dataset, "problems", None)
    return problems if isinstance(problems, Problems) else None


@dataclass(frozen=True)
class Evidence(Generic[ModelT, SplitT, PredictionsT]):
    """A model's predictions for one split, with all that they can be set beside."""

    model: ModelT
    split: SplitT
    predictions: PredictionsT
    options: EvaluationOptions
    test: tuple[SplitT, PredictionsT] | None = None
    baselines: Mapping[str, PredictionsT] = field(default_factory=dict)  # By title.
    run_dir: Path | None = None  # Where to write more files, if the split chose this model.
    frames_of: FramesOf = measure_frames  # A run gives one that keeps them.
    name: str = "valid"  # The split's.


@dataclass
class Assessment:
    summary: Summary
    scores: Scores
    objections: list[Objection] = field(default_factory=list)
    leads: dict[str, Estimate] = field(default_factory=dict)  # Over each baseline.
    findings: list[str] = field(default_factory=list)  # Sentences for the report.
    doubts: list[Objection] = field(default_factory=list)  # No reasons to refuse it.
    sections: Sections | None = None
    prompt_check: tuple[bool, Summary] | None = None
    verdicts: dict[str, Verdicts] = field(default_factory=dict)  # On the split, then on test.
    mistakes: list[Gallery] = field(default_factory=list)  # The escapes and the false rejects.


@dataclass(frozen=True)
class PredictRequest:
    """What `coach predict` was asked."""

    paths: Sequence[Path]
    format: str
    prompts: Sequence[str] = ()
    min_confidence: float | None = None
    max_detections: int | None = None
    draw: Path | None = None
    emit: Listener = ignore

    def require_plain(self, task: str) -> None:
        if self.prompts or self.draw or self.min_confidence is not None or self.format == "csv":
            raise InputError(
                f"A model for {task} takes no --prompt, --min-confidence, --draw or csv. Leave "
                "them out."
            )


class Task(ABC, Generic[ModelT, SplitT, PredictionsT]):
    """A new one needs a name and the three abstract methods."""

    name: str
    unit = "examples"
    formats: Sequence[str] = ("jsonl",)  # Of `coach predict`. The first is the default.

    @abstractmethod
    def read_dataset(self, folder: Path, options: ReadOptions) -> Dataset:
        """Read and check the dataset. Raise DatasetError with all that is wrong."""

    @abstractmethod
    def predict(self, model: ModelT, split: SplitT) -> PredictionsT:
        """Run the model over a split."""

    @abstractmethod
    def score(self, split: SplitT, predictions: PredictionsT) -> Summary:
        """Return the scores. The gate compares the first value, and higher is better."""

    def check_dataset(self, folder: Path, options: ReadOptions) -> dict[str, Any]:
        """Return the result of `coach check`."""
        self.read_dataset(folder, options)
        return {"ok": True, "format": self.name, "classes": [], "splits": {}, "problems": []}

    def check_rules(self, data: Dataset | SplitT, rules: RuleSettings) -> None:
        """Raise SettingsError if the rules, of which there are some, do not fit the data."""
        raise SettingsError(f"A model for {self.name} takes no `rules`. Remove them.")

    def read_splits(self, path: Path) -> Mapping[str, SplitT]:
        """Read the splits of a run's dataset.json."""
        return {name: split for name, split in read_json(path).items() if name in SPLIT_NAMES}

    def check_parity(
        self, run_dir: Path, model: ModelT, split: SplitT, predictions: Callable[[], PredictionsT]
    ) -> Parity:
        """Compare the model with PyTorch. By default, reference.json has its first predictions."""
        expected = np.array(read_json(run_dir / files.REFERENCE))
        found = np.array(cast(Sequence[Any], predictions())[: len(expected)])
        gap = float(np.abs(found - expected).max())
        faults = [] if gap <= TOLERANCE else [f"outputs differ by {gap:.2g}, over {TOLERANCE}"]
        return Parity({"difference": gap}, faults)

    def draw_previews(
        self, split: SplitT, predictions: PredictionsT, manifest: Manifest, folder: Path
    ) -> dict[str, Path]:
        """Write pictures into `folder`, and return those for the UI."""
        return {}

    def assess(self, evidence: Evidence[ModelT, SplitT, PredictionsT]) -> Assessment:
        """Return the scores, with any intervals, objections and sections of the report."""
        summary = self.score(evidence.split, evidence.predictions)
        return Assessment(summary, Scores.of(summary))

    def predict_files(self, model: ModelT, request: PredictRequest, out: TextIO) -> dict[str, Any]:
        """Write the output of `coach predict`. Return counts, and any `errors`."""
        request.require_plain(self.name)
        paths = find_images(request.paths)
        errors = []
        for path in paths:
            try:
                print(
                    json.dumps({"file_name": str(path), "result": model.infer(path)}),
                    file=out,
                    flush=True,
                )
            except InputError as error:
                errors.append(str(error))
        return {"images": len(paths) - len(errors), "errors": errors}


def predict_timed(
    predict: Callable[[ModelT, SplitT], PredictionsT], model: ModelT, split: SplitT, unit: str
) -> tuple[PredictionsT, dict[str, Value]]:
    """Return the predictions, and where and how fast they were made."""
    backend = model.backend(model.batch_calls)
    count = len(split.samples if isinstance(split, Split) else cast(Sized, split))
    began = time.perf_counter()
    predictions = predict(model, split)
    speed: dict[str, Value] = {
        "provider": backend.provider,
        "provider_reason": backend.reason,
        "precision": backend.precision,
        unit: count,
        f"{unit}_per_second": count / (time.perf_counter() - began),
    }
    if backend.fell_back:
        speed["fell_back"] = True
    return predictions, speed


def split_key(split: object) -> str:
    """Return a hash of the split. Predictions are kept for as long as it stays the same."""
    return split.fingerprint() if isinstance(split, Split) else json_sha256(repr(split))
