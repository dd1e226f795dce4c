"""Token sequences, as the pipeline sees them."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from coach_pipeline.contract.recipes.trm import PairSplits, TokenPair, TrmReference, exact_match
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.reporting.summary import Parity, Summary
from coach_pipeline.tasks.base import Assessment, Evidence, PredictRequest, Task
from coach_pipeline.tasks.sequences import dataset
from coach_runtime import files
from coach_runtime.errors import InputError
from coach_runtime.models.trm import RecursiveModel

Split = Sequence[TokenPair]
Answers = dict[str, Any]  # `halted` has each example's answer.

# A recursion magnifies rounding where the model is unsure, so a few answers may differ.
_TOLERANCES = {"confidence_difference": 0.001, "share_of_answers_differing": 0.02}


class SequenceTask(Task[RecursiveModel, Split, Answers]):
    name = "sequences"

    def read_dataset(self, folder: Path, options: ReadOptions) -> dataset.TokenPairs:
        return dataset.TokenPairs.validate(folder)

    def check_dataset(self, folder: Path, options: ReadOptions) -> dict[str, Any]:
        return dataset.check(folder)

    def read_splits(self, path: Path) -> dict[str, list[TokenPair]]:
        return PairSplits.read(path).splits

    def predict(self, model: RecursiveModel, split: Split) -> Answers:
        return {"format_version": 1, "halted": model.infer_batch(pair.input_ids for pair in split)}

    def score(self, split: Split, predictions: Answers) -> Summary:
        return Summary({"exact_match": exact_match(predictions["halted"], split)})

    def assess(self, evidence: Evidence[RecursiveModel, Split, Answers]) -> Assessment:
        """Add the scores after fixed numbers of recursions."""
        assessment = super().assess(evidence)
        inputs = [pair.input_ids for pair in evidence.split]
        most = evidence.model.manifest["recursions"]
        rows = assessment.summary.tables["by_recursions"] = []
        for count in sorted({most, 2 * most, *(2**power for power in range(most.bit_length()))}):
            answers = evidence.model.infer_batch(inputs, recursions=count)
            rows.append({"recursions": count, "exact_match": exact_match(answers, evidence.split)})
        return assessment

    def check_parity(
        self, run_dir: Path, model: RecursiveModel, split: Split, predictions: Callable[[], Answers]
    ) -> Parity:
        theirs = TrmReference.read(run_dir / files.REFERENCE)
        inputs = [pair.input_ids for pair in split[: len(theirs.answers)]]
        gaps = np.abs(model.first_confidences(inputs) - theirs.first_confidences)
        differ = [a != b for a, b in zip(predictions()["halted"], theirs.answers, strict=False)]
        measured = dict(zip(_TOLERANCES, (float(gaps.max()), float(np.mean(differ))), strict=True))
        faults = [
            f"{name} is {measured[name]:.2g}, over {most:g}"
            for name, most in _TOLERANCES.items()
            if not measured[name] <= most
        ]
        return Parity(measured, faults)

    def predict_files(
        self, model: RecursiveModel, request: PredictRequest, out: TextIO
    ) -> dict[str, Any]:
        request.require_plain(self.name)
        count = 0
        for path in request.paths:
            problems = Problems()
            inputs = [
                line["input_ids"] for line in dataset.read_lines(path, ["input_ids"], problems)
            ]
            problems.raise_errors()
            try:
                for ids, answer in zip(inputs, model.stream(inputs), strict=True):
                    print(
                        json.dumps({"input_ids": ids, "output_ids": answer}), file=out, flush=True
                    )
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
            count += len(inputs)
        return {"answers": count}


SEQUENCES = SequenceTask()
