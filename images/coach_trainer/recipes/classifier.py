"""A linear head on each patch, trained by multiple-instance learning.

A faulty class is scored by its strongest patches, since a defect is small. A good class is scored
by the mean, since all of the part must be good. With enough good parts, an `AnomalyHead` beside it
finds defects of a kind that no class has.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from coach_pipeline.contract.cross_validation import MIN_SCORES, HeldOut, look_faulty
from coach_pipeline.contract.events import Warned
from coach_pipeline.contract.labels import Sample
from coach_runtime.models.patch_graph import InspectorDescription
from coach_trainer.anomaly.fitting import Fitting
from coach_trainer.anomaly.head import DEPTHS, AnomalyHead, Features
from coach_trainer.duplicates import near_duplicates, outline
from coach_trainer.patches import PatchFeatures, PatchModel, PatchTrainer, unit_length

_LAYERS = 2  # The linear heads read the last so many of the depths: layers 9 and 12 of twelve.
_AXES = 192
_PATCH_STEP = 4  # Every so many patches are enough to find the axes.
_SHARPNESS = 2  # Of the log-sum-exp, between a mean and a maximum.
_PENALTIES = (0.01, 0.06, 0.4)  # On the squared weights. Each gives a head.
_FOLDS, _ITERATIONS = 5, 30
_MAX_PATCHES = 1_000_000  # They are held in memory.
_MAX_VALID = 400  # Good images of valid, which are held beside them.
_IMAGES_AT_ONCE = 32
_MAX_GROUP = 0.15  # Of the images, so that a fold has room for it.


class Classifier(PatchModel):
    mean: Tensor
    axes: Tensor  # (width, axes)
    weight: Tensor  # (axes, heads, classes)
    bias: Tensor
    scales: Tensor  # (heads,): what each head's logits count for.
    is_good: Tensor

    def __init__(
        self, backbone: PatchFeatures, is_good: list[bool], anomaly: AnomalyHead | None
    ) -> None:
        super().__init__(backbone)
        self.anomaly = anomaly
        self.outputs = "score", "heatmap", "probabilities"
        if anomaly:
            self.outputs += "unknown_score", "unknown_heatmap"
        width = _LAYERS * backbone.width
        shape = min(_AXES, width // 2), len(_PENALTIES), len(is_good)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("axes", torch.zeros(width, shape[0]))
        self.register_buffer("weight", torch.zeros(shape))
        self.register_buffer("bias", torch.zeros(len(is_good)))
        self.register_buffer("scales", torch.ones(len(_PENALTIES)))
        self.register_buffer("is_good", torch.tensor(is_good))

    def head(self, layers: list[Tensor], contrast: Tensor, examples: Tensor) -> tuple[Tensor, ...]:
        centred = unit_length(layers[-_LAYERS:])[None] - self.mean
        unknown = self.anomaly(Features.of(layers, contrast), examples) if self.anomaly else ()
        return *self._classify(centred), *unknown, centred.mean(dim=(1, 2))

    def _classify(self, centred: Tensor) -> tuple[Tensor, ...]:
        weight = self.axes @ self.weight.flatten(1)
        by_head = (centred @ weight).unflatten(3, self.weight.shape[1:])
        flat = by_head.flatten(1, 2)
        scales = self.scales[:, None]
        pooled = pool(flat, torch.ones_like(flat[..., :1, :1]), self.is_good)
        probabilities = ((pooled * scales).sum(dim=1) + self.bias).softmax(dim=-1)
        evidence = (by_head * scales / scales.sum()).sum(dim=3)
        faulty = probabilities * ~self.is_good
        attention = (_SHARPNESS * (evidence - evidence.amax(dim=(1, 2), keepdim=True))).exp()
        shares = faulty / faulty.sum(dim=-1, keepdim=True).clamp(min=1e-30)
        heatmap = (attention * shares[:, None, None]).sum(dim=-1)
        return faulty.sum(dim=-1).clamp(max=1), heatmap, probabilities


def pool(evidence: Tensor, is_real: Tensor, is_good: Tensor) -> Tensor:
    """Pool (images, patches, ..., classes) over its patches. `is_real` is 0 for padding."""
    shares = is_real / is_real.sum(dim=1, keepdim=True)
    strongest = (_SHARPNESS * evidence + shares.log()).logsumexp(dim=1) / _SHARPNESS
    return torch.where(is_good, (evidence * shares).sum(dim=1), strongest)


class ClassifierTrainer(PatchTrainer):
    model: Classifier
    depths = (*DEPTHS, 1)
    retired_weights = ("suspects",)

    def build(self, backbone: PatchFeatures) -> Classifier:
        is_good = [name in self.train.good for name in self.train.classes]
        good = sum(not self.train.is_faulty(sample) for sample in self.train.samples)
        # A stored job with no `crop` is from before unknown defects were looked for.
        finds_unknown = good >= MIN_SCORES and "crop" in self.session.job.params
        anomaly = AnomalyHead(backbone.width, self.patches) if finds_unknown else None
        return Classifier(backbone, is_good, anomaly)

    def describe(self) -> InspectorDescription:
        return InspectorDescription(self.grid, self.train.classes, self.train.good)

    def fit(self) -> dict[str, Any]:
        rows, folds = self._rows_and_folds()
        valid_rows = self.good_valid_rows()[:_MAX_VALID]
        places = [("train", row) for row in rows] + [("valid", row) for row in valid_rows]
        samples = [self.train.samples[row] for row in rows]
        self._find_axes(samples)
        samples += [self.valid.samples[row] for row in valid_rows]
        folds += [number % _FOLDS for number in range(len(valid_rows))]
        centred = (self._own_features(sample) - self.model.mean for sample in samples)
        projected = [(x @ self.model.axes).half() for x in centred]
        duplicates = near_duplicates([outline(x.float()) for x in projected])
        groups = groups_of(duplicates, max(round(_MAX_GROUP * len(rows)), 2))
        patches = pad_sequence([x.flatten(0, 1) for x in projected], batch_first=True)
        del projected
        labels = torch.tensor([s.annotations[0].label for s in samples], device=patches.device)
        is_learnt = torch.arange(len(samples), device=patches.device) < len(rows)
        in_fold = _kept_together(labels.new_tensor(folds), groups, labels, is_learnt)

        probabilities, results = self._fit_head(patches, labels, in_fold, is_learnt)
        is_good = self.model.is_good[labels]
        scores = probabilities[:, ~self.model.is_good].sum(dim=1)
        looks_faulty = torch.zeros_like(is_good)
        flags = look_faulty(scores[is_good].tolist(), scores[~is_good].tolist())
        looks_faulty[is_good] = is_good.new_tensor(flags.tolist())
        looks_faulty &= ~is_good.new_tensor([sample.is_corrected for sample in samples])
        if (looks_faulty & is_learnt).any():
            is_learnt &= ~looks_faulty
            probabilities, results = self._fit_head(patches, labels, in_fold, is_learnt)
            scores = probabilities[:, ~self.model.is_good].sum(dim=1)
        del patches

        unknown = self._fit_anomaly(samples, is_good & ~looks_faulty, len(rows))
        held_out = [
            HeldOut(
                split=name,
                row=row,
                score=float(scores[n]),
                near_duplicates=len(duplicates[n]),
                looks_faulty=bool(looks_faulty[n]),
                probabilities=probabilities[n].tolist(),
                unknown_score=unknown.get(n),
            )
            for n, (name, row) in enumerate(places)
        ]
        self.keep_scores(held_out)
        return results

    def _own_features(self, sample: Sample) -> Tensor:
        layers, _ = self.features(sample)
        return unit_length(layers[-_LAYERS:])

    def _find_axes(self, samples: Sequence[Sample]) -> None:
        """Find the principal axes in one pass, so that memory does not grow with the images."""
        model = self.model
        count = 0
        total = torch.zeros_like(model.mean, dtype=torch.float64)
        products = torch.outer(total, total)
        for sample in self.session.track("Computing frozen features", samples):
            patches = self._own_features(sample).flatten(0, 1)[::_PATCH_STEP]
            count += len(patches)
            total += patches.sum(dim=0)
            products += patches.T @ patches
        mean = total / count
        _, axes = torch.linalg.eigh((products / count - torch.outer(mean, mean)).cpu())
        model.mean.copy_(mean)
        model.axes.copy_(axes.flip(1)[:, : model.axes.shape[1]])

    def _fit_anomaly(
        self, samples: Sequence[Sample], is_good: Tensor, trained: int
    ) -> dict[int, float]:
        """Fit to the good ones of the first so many. Return every good one's score, by its row."""
        if not self.model.anomaly:
            return {}
        rows = is_good.nonzero()[:, 0].tolist()
        good = [samples[row] for row in rows]
        fitting = Fitting(self.model.anomaly, self.session, self.anomaly_features)
        looks_faulty, _ = fitting.learn_good(good, sum(row < trained for row in rows))
        fit = fitting.calibrate(good, looks_faulty)
        return dict(zip(rows, fit.scores, strict=True))

    def _fit_head(
        self, patches: Tensor, labels: Tensor, folds: Tensor, is_learnt: Tensor
    ) -> tuple[Tensor, dict[str, Any]]:
        """Return each image's probabilities from the heads that left its fold out, and results."""
        model = self.model
        spread = patches[:: max(len(patches) // 100, 1)].float().std().clamp(min=1e-6)
        # One head for each fold left out, and a last one from all the images.
        is_seen = folds[:, None] != torch.arange(_FOLDS + 1, device=folds.device)
        is_seen &= is_learnt[:, None]
        truth = labels[is_learnt]
        biases, held_out, losses = [], [], []
        for n, penalty in enumerate(self.session.track("Fitting the head", _PENALTIES)):
            (weight, bias), logits = _fit_heads(
                patches, spread, labels, is_seen, model.is_good, penalty
            )
            unseen = logits[torch.arange(len(labels)), folds]
            _, model.scales[n], shift = _calibrate(unseen[is_learnt], truth)
            model.weight[:, n] = weight[:, -1] / spread
            biases.append(bias[-1] * model.scales[n] + shift)
            held_out.append(unseen * model.scales[n] + shift)
            losses.append(
                functional.cross_entropy(held_out[-1][is_learnt], truth, reduction="none")
            )
        shares = _shares_of_the_best(torch.stack(losses))
        averaged = torch.tensordot(shares, torch.stack(held_out), 1)
        loss, scale, shift = _calibrate(averaged[is_learnt], truth)
        model.scales *= shares * scale
        model.bias.copy_(shares @ torch.stack(biases) * scale + shift)
        probabilities = (averaged * scale + shift).softmax(dim=1)
        is_right = probabilities[is_learnt].argmax(dim=1) == truth
        return probabilities, {
            "images": len(truth),
            "penalties": [p for p, share in zip(_PENALTIES, shares, strict=True) if share],
            "cross_validated_loss": loss,
            "cross_validated_accuracy": is_right.float().mean().item(),
        }

    def _rows_and_folds(self) -> tuple[list[int], list[int]]:
        """Choose the images. Neighbours in a folder are often alike, so they share a fold."""
        by_class = defaultdict[int, list[int]](list)
        for row, sample in enumerate(self.train.samples):
            by_class[sample.annotations[0].label].append(row)
        room = _MAX_PATCHES // self.patches
        rows, folds = list[int](), list[int]()
        for done, of_class in enumerate(sorted(by_class.values(), key=len)):
            count = min(len(of_class), max((room - len(rows)) // (len(by_class) - done), _FOLDS))
            rows += [of_class[n * len(of_class) // count] for n in range(count)]
            folds += [n * _FOLDS // count for n in range(count)]
        if len(rows) < len(self.train.samples):
            message = (
                f"The head is fitted to {len(rows):,} of {len(self.train.samples):,} training "
                "images: an even spread of the larger classes. A lower image_size fits more."
            )
            self.session.emit(Warned(message=message))
        return rows, folds


def groups_of(duplicates: Sequence[Sequence[int]], most: int) -> list[int]:
    """Join near-duplicates, nearest first, into groups of up to `most`. Name each by its first."""
    members = [[row] for row in range(len(duplicates))]
    pairs = sorted(
        (rank, row, other)
        for row, others in enumerate(duplicates)
        for rank, other in enumerate(others[:most])
    )
    for _, row, other in pairs:
        if members[row] is not members[other] and len(members[row] + members[other]) <= most:
            joined = members[row] + members[other]
            for member in joined:
                members[member] = joined
    return [min(group) for group in members]


def _kept_together(
    folds: Tensor, groups: Sequence[int], labels: Tensor, is_learnt: Tensor
) -> Tensor:
    """Move near-duplicates to one fold, unless that would put a whole class in it."""
    moved = folds[list(groups)]
    for label in labels[is_learnt].unique():
        is_own = is_learnt & (labels == label)
        if len(moved[is_own].unique()) == 1:
            moved[is_own] = folds[is_own]
    return moved


def _shares_of_the_best(losses: Tensor) -> Tensor:
    """Weigh alike the heads within a standard error of the best, from losses (heads, images).

    On few images, the very best is a matter of chance, down to the processor's rounding.
    """
    means = losses.mean(dim=1)
    error = losses[means.argmin()].std(correction=0) / losses.shape[1] ** 0.5
    is_near: Tensor = (means <= means.min() + error).float()
    return is_near / is_near.sum()


def _minimise(variables: list[Tensor], terms: Callable[[], Iterable[Tensor]]) -> None:
    """Minimise the terms' sum. Each is differentiated as it comes, so memory stays flat."""
    optimiser = torch.optim.LBFGS(variables, max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def evaluate() -> float:
        optimiser.zero_grad()
        total = variables[0].new_zeros(())
        for term in terms():
            term.backward()
            total += term.detach()
        return total.item()

    optimiser.step(evaluate)


def _fit_heads(
    patches: Tensor,
    spread: Tensor,
    labels: Tensor,
    is_seen: Tensor,
    is_good: Tensor,
    penalty: float,
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Return each head's weights and biases, and the logits (images, heads, classes)."""
    shape = is_seen.shape[1], len(is_good)
    weight = torch.zeros(patches.shape[2], *shape, device=patches.device, requires_grad=True)
    bias = torch.zeros(shape, device=patches.device, requires_grad=True)
    counts = labels.bincount(is_seen[:, -1].float()).float().clamp(min=1)
    shares = is_seen / counts[labels, None]  # Classes weigh alike.
    shares /= shares.sum(dim=0).clamp(min=1e-9)
    is_real = patches.any(dim=2)[..., None, None].float()
    chunks = [slice(n, n + _IMAGES_AT_ONCE) for n in range(0, len(labels), _IMAGES_AT_ONCE)]

    def logits(some: slice) -> Tensor:
        evidence = torch.tensordot(patches[some].float(), weight / spread, 1)
        return pool(evidence, is_real[some], is_good) + bias

    def terms() -> Iterator[Tensor]:
        yield penalty * (weight.square().sum() + 1e-3 * bias.square().sum())
        for some in chunks:
            wanted = labels[some, None].expand(-1, shape[0])
            errors = functional.cross_entropy(logits(some).mT, wanted, reduction="none")
            yield (errors * shares[some]).sum()

    _minimise([weight, bias], terms)
    with torch.no_grad():
        return (weight.detach(), bias.detach()), torch.cat([*map(logits, chunks)])


def _calibrate(logits: Tensor, labels: Tensor) -> tuple[float, Tensor, Tensor]:
    """Fit a temperature and a bias. Return the loss, the scale and the bias.

    Targets are smoothed as Platt's are, so that few images never give certainty.
    """
    log_scale, bias = (logits.new_zeros(n, requires_grad=True) for n in ((), logits.shape[1:]))
    smoothing = min(logits.shape[1] / (len(labels) + logits.shape[1]), 0.5)

    def loss() -> Tensor:
        scaled = logits * log_scale.clamp(-5, 5).exp() + bias
        return functional.cross_entropy(scaled, labels, label_smoothing=smoothing)

    _minimise([log_scale, bias], lambda: [loss()])
    return loss().item(), log_scale.detach().clamp(-5, 5).exp(), bias.detach()
