"""The trainer half of `trm`: deep supervision, validation and export."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from coach_pipeline.contract.recipes import trm
from coach_runtime import files
from coach_runtime.models import trm_graph
from coach_trainer.export.onnx_graph import save_graph, trace
from coach_trainer.job import RecipeTrainer, Session
from coach_trainer.recipes.trm.model import TinyRecursiveModel

PARITY_EXAMPLES = 200
EXPLORATION = 0.1  # The share of examples that recurse past their halt, to learn to stay right.


class TrmTrainer(RecipeTrainer):
    model: TinyRecursiveModel
    params: trm.TrmParams
    unit = "tokens"

    def __init__(self, session: Session) -> None:
        self._session = session
        self.params = trm.TrmParams.of_job(session.job.params)
        data = trm.PairSplits.read(session.run / files.DATASET)
        self._shape = data.shape
        train, self._valid = data.splits["train"], data.splits["valid"]
        self.model = TinyRecursiveModel(self.params, data.shape).to(session.device)
        self.example_names = [f"line {pair.line} of train" for pair in train]
        self.units_per_example = data.shape.length
        self._inputs = self._tensor([pair.input_ids for pair in train])
        self._targets = self._tensor([pair.target_ids for pair in train])

    def losses(self, examples: Sequence[int], epoch: int) -> dict[str, Tensor]:
        inputs, targets = self._inputs[list(examples)], self._targets[list(examples)]
        most = self.params.recursions
        explores = torch.rand(len(examples)) < EXPLORATION
        least = (torch.randint(1, most + 1, explores.shape) * explores).to(inputs.device)
        answer, latent = self.model.first_state(inputs)
        token_losses, halt_losses = [], []
        for done in range(1, most + 1):
            logits, halt, answer, latent = self.model(inputs, answer, latent)
            scored = targets != trm.IGNORED
            each = functional.cross_entropy(
                logits.flatten(0, 1), targets.flatten(), reduction="none"
            )
            token_losses.append(each.view_as(targets).sum(dim=1) / scored.sum(dim=1))
            is_right = ((logits.argmax(dim=2) == targets) | ~scored).all(dim=1).to(halt.dtype)
            halt_losses.append(
                functional.binary_cross_entropy_with_logits(halt, is_right, reduction="none")
            )
            going_on = (halt.sigmoid() <= trm_graph.HALT_ABOVE) | (least > done)
            if not going_on.any():
                break
            inputs, targets, least, answer, latent = (
                value.detach()[going_on] for value in (inputs, targets, least, answer, latent)
            )
        share = 1 / (len(examples) * most)
        return {
            "tokens": torch.cat(token_losses).sum() * share,
            "halting": torch.cat(halt_losses).sum() * share * self.params.halt_weight,
        }

    def validate(self) -> dict[str, float]:
        return {"exact_match": trm.exact_match(self._solve(self._valid), self._valid)}

    @torch.no_grad()
    def export(self) -> dict[str, Any]:
        session = self._session
        pairs = self._valid[:PARITY_EXAMPLES]
        confidences = []
        for inputs in self._batches(pairs):
            logits, halt, *_ = self.model(inputs, *self.model.first_state(inputs))
            both = [logits.softmax(dim=2).amax(dim=2), halt.sigmoid()[:, None]]
            confidences += torch.cat(both, dim=1).tolist()
        reference = trm.TrmReference(first_confidences=confidences, answers=self._solve(pairs))
        reference.write(session.run / files.REFERENCE)

        def recurse(*inputs: Tensor) -> tuple[Tensor, ...]:
            logits, halt, answer, latent = self.model(*inputs)
            return logits, halt.sigmoid(), answer, latent

        ids = torch.zeros(3, self._shape.length, dtype=torch.int64)
        examples = (ids, *self.model.cpu().first_state(ids))
        named = {name: (one, "batch") for name, one in zip(trm_graph.INPUTS, examples, strict=True)}
        save_graph(trace(self.model, recurse, named, trm_graph.OUTPUTS), session.run)
        session.announce(files.ONNX, files.ONNX_DATA)
        shape = self._shape
        return asdict(trm_graph.TrmDescription(shape, self.params.width, self.params.recursions))

    def _solve(self, pairs: Sequence[trm.TokenPair]) -> list[list[int]]:
        answers: list[list[int]] = []
        for inputs in self._batches(pairs):
            self._session.lifeline.check()
            answer, latent = self.model.first_state(inputs)
            found = torch.empty_like(inputs)
            rows = torch.arange(len(inputs), device=inputs.device)
            for _ in range(self.params.recursions):
                logits, halt, answer, latent = self.model(inputs[rows], answer, latent)
                found[rows] = logits.argmax(dim=2)
                going_on = halt.sigmoid() <= trm_graph.HALT_ABOVE
                if not going_on.any():
                    break
                rows, answer, latent = rows[going_on], answer[going_on], latent[going_on]
            answers += map(self._shape.unpad, found.tolist())
        return answers

    def _batches(self, pairs: Sequence[trm.TokenPair]) -> Sequence[Tensor]:
        return torch.split(self._tensor([pair.input_ids for pair in pairs]), self.params.batch_size)

    def _tensor(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return torch.from_numpy(self._shape.pad(rows)).to(self._session.device)


TrmRecipe = TrmTrainer  # The name in stored jobs.
