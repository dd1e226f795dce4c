"""A task: one kind of problem, with its datasets, predictions, metrics and report sections."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TextIO

import numpy as np

from coach_pipeline.contract.events import Listener, ignore
from coach_pipeline.contract.labels import LabelledImages
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.index.listing import find_images
from coach_pipeline.datasets.index.names import SPLIT_NAMES
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.reporting.page import Sections
from coach_pipeline.reporting.summary import Parity, Summary, Value
from coach_pipeline.tasks.labelled_parts import Verdicts
from coach_pipeline.tasks.options import EvaluationOptions, RuleSettings
from coach_pipeline.tasks.scores import Estimate, Objection, Scores
from coach_runtime import files
from coach_runtime.errors import InputError, SettingsError
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import json_sha256, read_json

Timed = tuple[Any, dict[str, Value]]  # Predictions, and where and how fast they were made.
_TOLERANCE = 1e-3


class Dataset(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes when, and only when, the content does."""

    def files(self) -> Iterable[Path]:
        """The real paths that the trainer reads, beside what `write` gives it."""

    def write(self, path: Path) -> None:
        """Write the run's dataset.json, in a form that the recipe's trainer half reads."""

    def summary(self) -> Summary: ...


@dataclass(frozen=True)
class Evidence:
    """A model's predictions for one split, with all that they can be set beside."""

    model: Any
    split: Any
    predictions: Any
    options: EvaluationOptions
    test: tuple[Any, Any] | None = None  # The test split, and its predictions.
    baselines: Mapping[str, Any] = field(default_factory=dict)  # Others' predictions, by title.
    run_dir: Path | None = None  # Where to write more files, if the split chose this model.


@dataclass
class Assessment:
    summary: Summary
    scores: Scores
    objections: list[Objection] = field(default_factory=list)
    leads: dict[str, Estimate] = field(default_factory=dict)  # Over each baseline.
    findings: list[str] = field(default_factory=list)  # Sentences, of which the first leads.
    is_sure: bool = True
    sections: Sections | None = None
    prompt_check: tuple[bool, Summary] | None = None
    verdicts: Verdicts | None = None  # On the split and on test.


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


class Task(ABC):
    """A new one needs a name and the three abstract methods.

    A split is what `read_splits` gives, and predictions are anything that JSON can hold.
    """

    name: str
    unit = "examples"
    formats: Sequence[str] = ("jsonl",)  # Of `coach predict`. The first is the default.
    demo_name: str | None = None

    @abstractmethod
    def read_dataset(self, folder: Path, options: ReadOptions) -> Dataset:
        """Raises DatasetError with all that is wrong."""

    @abstractmethod
    def predict(self, model: Any, split: Any) -> Any: ...

    @abstractmethod
    def score(self, split: Any, predictions: Any) -> Summary:
        """The gate compares the first value, and higher is better."""

    def check_dataset(self, folder: Path, options: ReadOptions) -> dict[str, Any]:
        """For `coach check`."""
        self.read_dataset(folder, options)
        return {"ok": True, "format": self.name, "classes": [], "splits": {}, "problems": []}

    def problems(self, dataset: Any) -> Problems | None:
        """Its warnings, for Dagster's checks, if the task lists them."""
        return None

    def check_rules(self, data: Any, rules: RuleSettings) -> None:
        """Raises SettingsError if they do not fit the dataset or split. There are some."""
        raise SettingsError(f"A model for {self.name} takes no `rules`. Remove them.")

    def labelled_images(self, dataset: Any) -> LabelledImages:
        """For `coach check --draw`."""
        raise InputError(f"A dataset for {self.name} has no labelled images. Leave out --draw.")

    def write_demo(self, folder: Path) -> None:
        raise NotImplementedError

    def read_splits(self, path: Path) -> dict[str, Any]:
        """From a run's dataset.json."""
        return {name: split for name, split in read_json(path).items() if name in SPLIT_NAMES}

    def split_key(self, split: Any) -> str:
        """Predictions are kept for as long as this stays the same."""
        return json_sha256(repr(split))

    def split_size(self, split: Any) -> int:
        return len(split)

    def describe_data(self, splits: Mapping[str, Any]) -> dict[str, Any]:
        """Fields for the manifest."""
        return {}

    def predict_unseen(self, model: Any, split: Any) -> Any:
        """On a dataset that the model was not trained on."""
        return self.predict(model, split)

    def predict_timed(self, model: Any, split: Any, is_unseen: bool = False) -> Timed:
        session, count = model.backend(model.batch_calls), self.split_size(split)
        began = time.perf_counter()
        predictions = (self.predict_unseen if is_unseen else self.predict)(model, split)
        return predictions, {
            "provider": session.provider,
            "provider_reason": session.reason,
            "precision": session.precision,
            self.unit: count,
            f"{self.unit}_per_second": count / (time.perf_counter() - began),
            **({"fell_back": True} if session.fell_back else {}),
        }

    def check_parity(
        self, run_dir: Path, model: Any, split: Any, predictions: Callable[[], Any]
    ) -> Parity:
        """By default, reference.json holds PyTorch's first few predictions, as numbers."""
        expected = np.array(read_json(run_dir / files.REFERENCE))
        gap = float(np.abs(np.array(predictions()[: len(expected)]) - expected).max())
        faults = [] if gap <= _TOLERANCE else [f"outputs differ by {gap:.2g}, over {_TOLERANCE}"]
        return Parity({"difference": gap}, faults)

    def draw_previews(
        self, split: Any, predictions: Any, manifest: Manifest, folder: Path
    ) -> dict[str, Path]:
        """Write pictures into `folder`, and return those for the UI."""
        return {}

    def gate_scores(self, split: Any, predictions: Any, manifest: Manifest) -> Scores:
        return Scores.of(self.score(split, predictions))

    def assess(self, evidence: Evidence) -> Assessment:
        summary = self.score(evidence.split, evidence.predictions)
        return Assessment(summary, Scores.of(summary))

    def predict_files(self, model: Any, request: PredictRequest, out: TextIO) -> dict[str, Any]:
        """For `coach predict`. Returns counts, and any `errors`."""
        request.require_plain(self.name)
        paths, errors = find_images(request.paths), []
        for path in paths:
            try:
                print(json.dumps({"file_name": str(path), "result": model.infer(path)}), file=out)
            except InputError as error:
                errors.append(str(error))
        return {"images": len(paths) - len(errors), "errors": errors}

    def prelabel(
        self, model: Any, request: PredictRequest, names: Sequence[str]
    ) -> tuple[dict[str, Any], list[str]]:
        """A COCO file's content, and the errors. `names` has a class's name for each prompt."""
        raise SettingsError("Only a detector can pre-label images. Set `model` to owlvit or sam3.")
