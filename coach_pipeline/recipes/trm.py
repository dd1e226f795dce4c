"""The Tiny Recursive Model: token sequences in, token sequences out, trained from scratch."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import InputError
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.contract.recipes import trm
from coach_pipeline.contract.stored import Stored
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.execution.protocols import TrainerImage
from coach_pipeline.reporting.summary import Parity, Summary, Value
from coach_pipeline.runtime.model_folder import open_model
from coach_pipeline.runtime.recursive import RecursiveModel
from coach_pipeline.tasks.sequences import dataset
from coach_pipeline.tasks.sequences.sudoku import write_sudoku

# A recursion magnifies rounding where the model is unsure, so a few answers may differ.
_TOLERANCES = {"confidence_difference": 0.001, "share_of_answers_differing": 0.02}


class Answers(Stored):
    """`predictions.json`: an answer for each line of valid, in order."""

    halted: list[list[int]]
    after_recursions: dict[int, list[list[int]]]


class TrmRecipe:
    name = "trm"
    params_type = trm.TrmParams
    image = TrainerImage("coach_trainer.recipes.trm.recipe:TrmRecipe")
    base_model = None
    demo_name = "synthetic-sudoku"

    def read_dataset(self, folder: Path) -> dataset.TokenPairs:
        return dataset.TokenPairs.validate(folder)

    def check_dataset(self, folder: Path) -> dict[str, Any]:
        return dataset.check(folder)

    def write_demo(self, folder: Path) -> None:
        write_sudoku(folder)

    def load(self, model_dir: str | os.PathLike[str], *, device: str = "auto") -> RecursiveModel:
        return RecursiveModel(*open_model(model_dir, self.name), device)

    def check_parity(self, run_dir: Path, manifest: dict[str, Any], device: str) -> Parity:
        theirs = trm.TrmReference.read(run_dir / files.REFERENCE)
        inputs = [pair.input_ids for pair in _valid(run_dir)[: len(theirs.answers)]]
        model = RecursiveModel(run_dir, Manifest(**manifest), device)
        gaps = np.abs(model._first_confidences(inputs) - theirs.first_confidences)
        differ = [a != b for a, b in zip(model.infer_batch(inputs), theirs.answers, strict=True)]
        measured = dict(zip(_TOLERANCES, (float(gaps.max()), float(np.mean(differ))), strict=True))
        faults = [
            f"{name} is {measured[name]:.2g}, over {most:g}"
            for name, most in _TOLERANCES.items()
            if not measured[name] <= most
        ]
        return Parity(measured, faults)

    def predict_validation(self, run_dir: Path, device: str) -> Summary:
        model, inputs = self.load(run_dir, device=device), [p.input_ids for p in _valid(run_dir)]
        session, most = model._session.get(), model._description.recursions
        began = time.perf_counter()
        halted = model.infer_batch(inputs)
        seconds = time.perf_counter() - began
        counts = sorted({most, 2 * most, *(2**power for power in range(most.bit_length()))})
        after = {count: model.infer_batch(inputs, recursions=count) for count in counts}
        Answers(halted=halted, after_recursions=after).write(run_dir / files.PREDICTIONS)
        return Summary(
            {
                "provider": session.provider,
                "provider_reason": session.reason,
                "examples": len(inputs),
                "examples_per_second": len(inputs) / seconds,
                "predictions": run_dir / files.PREDICTIONS,
            },
            warnings=[session.reason] if session.fell_back else [],
        )

    def evaluate(self, run_dir: Path) -> Summary:
        answers, valid = Answers.read(run_dir / files.PREDICTIONS), _valid(run_dir)

        def score(found: list[list[int]]) -> dict[str, Value]:
            return {"exact_match": trm.exact_match(found, valid)}

        rows = [{"recursions": n, **score(found)} for n, found in answers.after_recursions.items()]
        return Summary(score(answers.halted), {"by_recursions": rows})

    def untuned_key(self, manifest: Manifest) -> object:
        return [manifest.model_dump()["shape"], manifest.lineage.params]

    def predict_files(
        self, model_dir: Path, paths: Sequence[Path], out: TextIO, device: str
    ) -> int:
        model, count = self.load(model_dir, device=device), 0
        for path in paths:
            problems = Problems()
            lines = list(dataset.read_lines(path, ["input_ids"], problems))
            problems.raise_errors()
            try:
                answers = model.infer_batch(line["input_ids"] for line in lines)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
            for line, answer in zip(lines, answers, strict=True):
                print(json.dumps({"input_ids": line["input_ids"], "output_ids": answer}), file=out)
            count += len(lines)
        return count


def _valid(run_dir: Path) -> list[trm.Pair]:
    return trm.PairSplits.read(run_dir / files.DATASET).splits["valid"]


Trm = TrmRecipe()
