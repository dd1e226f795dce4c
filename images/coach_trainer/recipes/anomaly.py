"""Learns what good parts look like, and what the few faulty ones that it is shown have."""

from typing import Any

import torch
from torch import Tensor

from coach_pipeline.contract.cross_validation import HeldOut
from coach_pipeline.contract.events import Notice
from coach_pipeline.contract.labels import Sample
from coach_runtime.images.contrast import cell_maxima
from coach_runtime.images.masks import decode_mask
from coach_runtime.models.patch_graph import MAX_EXAMPLES, InspectorDescription
from coach_runtime.sampling import spread
from coach_trainer.anomaly.fitting import Fitting
from coach_trainer.anomaly.head import DEPTHS, AnomalyHead, Features
from coach_trainer.patches import PatchFeatures, PatchModel, PatchTrainer, unit_length


class AnomalyModel(PatchModel):
    outputs = ("score", "heatmap")
    are_alike: Tensor  # (examples, examples): the near-duplicates among the faulty parts.

    def __init__(self, backbone: PatchFeatures, patches: int, examples: int) -> None:
        super().__init__(backbone)
        self.anomaly = AnomalyHead(backbone.width, patches)
        self.register_buffer("are_alike", torch.eye(examples, dtype=torch.bool))

    def head(self, layers: list[Tensor], contrast: Tensor, examples: Tensor) -> tuple[Tensor, ...]:
        features = Features.of(layers, contrast)
        centred = unit_length([features.late - self.anomaly.late.mean])
        return *self.anomaly(features, examples), centred.mean(dim=(0, 1))[None]


class AnomalyTrainer(PatchTrainer):
    model: AnomalyModel
    depths = DEPTHS

    def build(self, backbone: PatchFeatures) -> AnomalyModel:
        return AnomalyModel(backbone, self.patches, len(self._faulty()))

    def fit(self) -> dict[str, Any]:
        places = [("train", row) for row in range(len(self.train.samples))]
        places += [("valid", row) for row in self.good_valid_rows()]
        splits = {"train": self.train, "valid": self.valid}
        good = [splits[name].samples[row] for name, row in places]

        fitting = Fitting(self.model.anomaly, self.session, self.anomaly_features)
        looks_faulty, is_learnt = fitting.learn_good(good, len(self.train.samples))
        examples = self._learn_faulty(fitting, good)
        fit = fitting.calibrate(good, looks_faulty)
        rows = zip(places, fit.scores, fit.near_duplicates, looks_faulty.tolist(), strict=True)
        held_out = [
            HeldOut(split=name, row=row, score=score, near_duplicates=alike, looks_faulty=flag)
            for (name, row), score, alike, flag in rows
        ]
        self.keep_scores(held_out)
        return {"images": int(is_learnt.sum()), "faulty_images": examples}

    def describe(self) -> InspectorDescription:
        faulty = self._faulty()
        examples = [
            [faulty[other].sha256 for other in row.nonzero()[:, 0].tolist()]
            for row in self.model.are_alike[: len(faulty)]
        ]
        return InspectorDescription(self.grid, self.train.good, self.train.good, examples)

    def _faulty(self) -> list[Sample]:
        """Return the faulty parts to learn from. The reader puts them all in valid."""
        return spread([*filter(self.valid.is_faulty, self.valid.samples)], MAX_EXAMPLES)

    def _learn_faulty(self, fitting: Fitting, good: list[Sample]) -> int:
        """Teach the head each faulty part's defect. Return how many there are."""
        faulty = self._faulty()
        if not faulty:
            return 0
        total = sum(map(self.valid.is_faulty, self.valid.samples))
        self.session.emit(Notice(message=f"Learning from {len(faulty)} of {total} faulty part(s)."))
        for sample in faulty:
            fitting.learn_faulty(sample, self._defect_patches(sample))
        # The good ones show what all images share.
        duplicates = fitting.find_duplicates([*faulty, *spread(good, MAX_EXAMPLES)])
        for number, others in enumerate(duplicates[: len(faulty)]):
            self.model.are_alike[number, [row for row in others if row < len(faulty)]] = True
        return len(faulty)

    def _defect_patches(self, sample: Sample) -> Tensor | None:
        """Flag the patches that the sample's mask touches, if it has one."""
        rle = sample.annotations[0].mask
        if not rle:
            return None
        columns, rows = self.grid.sides((sample.width, sample.height))
        is_defect = cell_maxima(decode_mask(rle), columns.edges(), rows.edges()).flatten()
        return torch.from_numpy(is_defect).to(self.session.device) if is_defect.any() else None
