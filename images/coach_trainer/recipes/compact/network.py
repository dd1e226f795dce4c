"""A backbone, a feature pyramid, a dense head, and prototype masks as in YOLACT."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from coach_trainer.pretrained import normalise
from coach_trainer.recipes.compact.backbone import FoldedConv, MobileNet
from coach_trainer.recipes.compact.unknown import UnknownHead

STRIDES = (8, 16, 32)
MASK_STRIDE = 2
# A side may lie this many strides behind its point, since a thin box can fall between points.
REACH = 0.5
_WIDTHS = {"small": 48, "large": 64}  # Of the pyramid and the head.
_MASK_WIDTH, _PROTOTYPES = 32, 8
_PRIOR = 0.01  # Every score at the start.
_MAX_LOG_DISTANCE = 6


class Candidates(NamedTuple):
    """One for each point of the pyramid."""

    logits: Tensor  # (batch, points, classes)
    log_distances: Tensor  # (batch, points, 4), to the box's sides.
    coefficients: Tensor | None  # (batch, points, prototypes)
    prototypes: Tensor | None  # (batch, prototypes, height, width)
    points: Tensor  # (points, 2): x and y in the input's pixels.
    strides: Tensor  # (points, 1)
    maps: tuple[list[Tensor], list[Tensor]] = ([], [])  # The backbone's, and the pyramid's.
    unknown: Tensor | None = None  # (batch, rows, columns)

    def boxes(self) -> Tensor:
        """Return corners, in the input's pixels."""
        distances = (self.log_distances.clamp(max=_MAX_LOG_DISTANCE).exp() - REACH) * self.strides
        return torch.cat([self.points - distances[..., :2], self.points + distances[..., 2:]], -1)

    def embedding(self) -> Tensor:
        """Describe each whole image. Means show its surface, and maxima any small defect."""
        backbone, levels = self.maps
        pooled = [functional.avg_pool2d(x, x.shape[2:]) for x in (*backbone, *levels)]
        pooled += [functional.max_pool2d(x, x.shape[2:]) for x in levels]
        return torch.cat(pooled, dim=1).flatten(1).float()


def _conv(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    padding = dilation * (kernel - 1) // 2
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _doubled(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0)


class _Pyramid(nn.Module):
    """Top down, then bottom up. Dilated filters let the top level see a long object whole."""

    def __init__(self, widths: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(_conv(inputs, width, 1) for inputs in widths)
        self.smooth = nn.ModuleList(_conv(width, width) for _ in widths)
        self.halve = nn.ModuleList(_conv(width, width, stride=2) for _ in widths[1:])
        self.context = nn.ModuleList(_conv(width, width, dilation=d) for d in (2, 3))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        levels = [lateral(x) for lateral, x in zip(self.lateral, maps, strict=True)]
        levels[-1] = self.smooth[-1](levels[-1])
        for dilated in self.context:
            levels[-1] = levels[-1] + dilated(levels[-1])
        for n in reversed(range(len(levels) - 1)):
            levels[n] = self.smooth[n](levels[n] + _doubled(levels[n + 1]))
        for n, halve in enumerate(self.halve):
            levels[n + 1] = levels[n + 1] + halve(levels[n])
        return levels


class _Branch(nn.Module):
    """The levels share its filters, which so learn from every object. Each has its own norm."""

    def __init__(self, width: int, biases: list[float]) -> None:
        super().__init__()
        convs = [_conv(width, width) for _ in STRIDES]
        self.levels = nn.ModuleList(convs)
        for conv in convs[1:]:
            conv[0] = convs[0][0]
        self.out = nn.Conv2d(width, len(biases), 1)
        nn.init.normal_(self.out.weight, std=0.01)
        self.out.bias = nn.Parameter(torch.tensor(biases))

    def forward(self, levels: list[Tensor]) -> Tensor:
        maps = (self.out(conv(x)) for conv, x in zip(self.levels, levels, strict=True))
        return torch.cat([x.flatten(2).mT for x in maps], dim=1).float()


class _Prototypes(nn.Module):
    """At stride 2, which a thin crack needs. Each cell at stride 4 gives four, for less work."""

    def __init__(self, widths: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.finest = _conv(widths[0], _MASK_WIDTH, 2, stride=2)
        self.fine, self.context = _conv(widths[1], _MASK_WIDTH, 1), _conv(width, _MASK_WIDTH, 1)
        self.out = nn.Sequential(
            _conv(_MASK_WIDTH, _MASK_WIDTH),
            _conv(_MASK_WIDTH, _MASK_WIDTH, dilation=2),
            nn.Conv2d(_MASK_WIDTH, 4 * _PROTOTYPES, 1),
            nn.PixelShuffle(2),
        )

    def forward(self, finest: Tensor, fine: Tensor, context: Tensor) -> Tensor:
        merged = self.finest(finest) + self.fine(fine) + _doubled(self.context(context))
        prototypes: Tensor = self.out(merged)
        return prototypes.float().contiguous()


class Network(nn.Module):
    boxes_from_masks: Tensor  # Validation chooses it, and the weights keep it.

    def __init__(self, backbone: MobileNet, size: str, classes: int, has_masks: bool) -> None:
        super().__init__()
        if size == "small":
            backbone.trim()
        width = _WIDTHS[size]
        self.backbone = backbone
        self.pyramid = _Pyramid(backbone.widths[3:], width)
        self.classify = _Branch(width, [math.log(_PRIOR / (1 - _PRIOR))] * classes)
        coefficients = _PROTOTYPES if has_masks else 0
        self.locate = _Branch(width, [1.0] * 4 + [0.25] * coefficients)
        self.mask_prototypes = _Prototypes(backbone.widths, width) if has_masks else None
        self.unknown: UnknownHead | None = None  # The export fits it, and the weights lack it.
        self.register_buffer("boxes_from_masks", torch.tensor(False))

    def forward(self, images: Tensor) -> Candidates:
        """Take uint8 (batch, height, width, 3), whose sides are multiples of the last stride."""
        finest, fine, frozen, *maps = self.backbone(self._normalised(images))
        levels = self.pyramid(maps)
        located = self.locate(levels)
        return Candidates(
            self.classify(levels),
            located[..., :4],
            located[..., 4:] if self.mask_prototypes else None,
            self.mask_prototypes(finest, fine, levels[0]) if self.mask_prototypes else None,
            *_grid(images.shape[2], images.shape[1], images.device),
            ([fine, *maps], levels),
            self.unknown(frozen) if self.unknown else None,
        )

    def frozen_features(self, images: Tensor) -> Tensor:
        """Return what the head for unknown defects reads."""
        return self.backbone.frozen(self._normalised(images))[-1]

    def _normalised(self, images: Tensor) -> Tensor:
        return normalise(images, *self.backbone.normalisation)

    def fold_norms(self) -> None:
        """Fold the batch norms in, for export. The network cannot be trained afterwards."""
        for module in list(self.modules()):
            if isinstance(module, FoldedConv):
                module.fold_gain()
            elif isinstance(module, nn.Sequential):
                match list(module):
                    case [nn.Conv2d() as conv, nn.BatchNorm2d() as norm, _]:
                        module[0], module[1] = fuse_conv_bn_eval(conv, norm), nn.Identity()

    def detect(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the graph's outputs. The embedding comes last."""
        found: Candidates = self(images)
        size = torch.tensor([images.shape[2], images.shape[1]] * 2, device=images.device)
        optional = found.coefficients, found.prototypes, found.unknown
        present = (output for output in optional if output is not None)
        return found.logits.sigmoid(), found.boxes() / size, *present, found.embedding()


def _grid(width: int, height: int, device: torch.device) -> tuple[Tensor, Tensor]:
    cells = [
        ((column + 0.5) * stride, (row + 0.5) * stride, stride)
        for stride in STRIDES
        for row in range(height // stride)
        for column in range(width // stride)
    ]
    grid = torch.tensor(cells, device=device)
    return grid[:, :2], grid[:, 2:]
