"""The trainer half. coach's loop does the steps, checkpoints, best weights and events."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from sorter_params import SorterParams
from torch import Tensor, nn

from coach_trainer.job import RecipeTrainer, Session


class SorterTrainer(RecipeTrainer):
    params: SorterParams
    unit = "images"

    def __init__(self, session: Session) -> None:
        self.session = session
        self.params = SorterParams.model_validate(session.job.params)
        self.data = json.loads((session.run / "dataset.json").read_text())
        self.example_names = [example["name"] for example in self.data["train"]]
        self.model = nn.Sequential(
            nn.Conv2d(3, self.params.width, 3),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(self.params.width, len(self.data["classes"])),
        ).to(session.device)

    def losses(self, examples: Sequence[int], epoch: int) -> dict[str, Tensor]:
        batch = [self.data["train"][index] for index in examples]
        logits = self.model(self._column(batch, "pixels"))
        return {"class": nn.functional.cross_entropy(logits, self._column(batch, "label"))}

    def validate(self) -> dict[str, float]:
        found = self.model(self._column(self.data["valid"], "pixels")).argmax(dim=1)
        return {
            "accuracy": (found == self._column(self.data["valid"], "label")).float().mean().item()
        }

    def export(self) -> dict[str, Any]:
        graph = nn.Sequential(self.model, nn.Softmax(dim=1)).eval()
        pixels = self._column(self.data["valid"][:1], "pixels")
        path = self.session.run / "model.onnx"
        names: dict[str, Any] = {"input_names": ["pixels"], "output_names": ["probabilities"]}
        torch.onnx.export(graph, (pixels,), path, external_data=False, **names)
        self.session.announce(path.name)
        (self.session.run / "reference.json").write_text(json.dumps(graph(pixels).tolist()))
        return {"classes": self.data["classes"]}

    def _column(self, examples: Sequence[dict[str, Any]], name: str) -> Tensor:
        return torch.tensor([example[name] for example in examples], device=self.session.device)
