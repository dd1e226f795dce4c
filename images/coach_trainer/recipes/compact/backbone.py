"""MobileNetV3-Large, built from timm's weights. The timm package itself needs torchvision."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from coach_trainer.job import Session
from coach_trainer.pretrained import IMAGENET, unusable

Weights = Mapping[str, Tensor]
Normalisation = tuple[Sequence[float], Sequence[float]]  # Means and standard deviations.
_STAGES = 6
_HALVING = (1, 2, 3, 5)  # The stages that begin with a stride of 2.
_NORM_EPSILON = 1e-5


class FoldedConv(nn.Module):
    """A convolution with its batch norm's statistics fixed and folded in."""

    gain: Tensor | None

    def __init__(self, weights: Weights, conv: str, norm: str, stride: int = 1) -> None:
        super().__init__()
        gain = weights[f"{norm}.weight"] / (weights[f"{norm}.running_var"] + _NORM_EPSILON).sqrt()
        self.weight = nn.Parameter(weights[f"{conv}.weight"].clone())
        self.bias = nn.Parameter(weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"])
        self.register_buffer("gain", gain[:, None, None, None], persistent=False)
        self.stride = stride
        self.padding = self.weight.shape[-1] // 2
        self.groups = len(gain) if self.weight.shape[1] == 1 else 1
        # On a CPU, the gradients of depthwise filters would take half of a step.
        self.requires_grad_(self.groups == 1)

    def fold_gain(self) -> None:
        """Fold in the gain. In training it stays apart, so one learning rate suits every filter."""
        assert self.gain is not None
        self.weight = nn.Parameter(self.weight * self.gain)
        self.gain = None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight if self.gain is None else self.weight * self.gain
        options = self.bias, self.stride, self.padding, 1, self.groups
        if self.groups > 1 and self.stride > 1 and x.requires_grad and x.is_cpu:
            with torch.autocast("cpu", enabled=False):  # Its gradient takes 50x as long in bf16.
                return functional.conv2d(x.float(), weight, *options).to(x.dtype)
        return functional.conv2d(x, weight, *options)


def _pointwise(weights: Weights, name: str) -> nn.Conv2d:
    outputs, inputs = weights[f"{name}.weight"].shape[:2]
    conv = nn.Conv2d(inputs, outputs, 1)
    conv.load_state_dict({part: weights[f"{name}.{part}"] for part in ("weight", "bias")})
    return conv


class _SqueezeExcite(nn.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__()
        self.reduce = _pointwise(weights, f"{name}.conv_reduce")
        self.expand = _pointwise(weights, f"{name}.conv_expand")

    def forward(self, x: Tensor) -> Tensor:
        pooled = functional.avg_pool2d(x, x.shape[2:])
        return x * functional.hardsigmoid(self.expand(self.reduce(pooled).relu()))


class _Block(nn.Module):
    def __init__(
        self, weights: Weights, name: str, stride: int, activation: Callable[..., nn.Module]
    ) -> None:
        super().__init__()
        expands = f"{name}.conv_pwl.weight" in weights
        convs = ("conv_pw", "conv_dw", "conv_pwl") if expands else ("conv_dw", "conv_pw")
        self.layers = nn.Sequential()
        for number, conv in enumerate(convs, start=1):
            step = stride if conv == "conv_dw" else 1
            self.layers.append(FoldedConv(weights, f"{name}.{conv}", f"{name}.bn{number}", step))
            if number < len(convs):
                self.layers.append(activation(inplace=True))
            if conv == "conv_dw" and f"{name}.se.conv_reduce.weight" in weights:
                self.layers.append(_SqueezeExcite(weights, f"{name}.se"))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        return x + y if x.shape[1:] == y.shape[1:] else y


class MobileNet(nn.Module):
    """The layers above stride 8 stay frozen: they learn little, and cost the most."""

    widths = (16, 24, 40, 40, 112, 160)  # Frozen at strides 2, 4 and 8, then at 8, 16 and 32.

    def __init__(self, weights: Weights, normalisation: Normalisation = IMAGENET) -> None:
        super().__init__()
        self.normalisation = normalisation
        stem = nn.Sequential(FoldedConv(weights, "conv_stem", "bn1", 2), nn.Hardswish(inplace=True))
        stages = []
        for stage in range(_STAGES):
            depth = sum(n.startswith(f"blocks.{stage}.") and "conv_dw" in n for n in weights)
            strides = [2 if stage in _HALVING else 1] + [1] * (depth - 1)
            activation = nn.ReLU if stage < 3 else nn.Hardswish
            blocks = (
                _Block(weights, f"blocks.{stage}.{number}", stride, activation)
                for number, stride in enumerate(strides)
            )
            stages.append(nn.Sequential(*blocks))
        self.first = nn.Sequential(stem, stages[0]).requires_grad_(False)
        self.second = stages[1].requires_grad_(False)
        self.third = stages[2][0].requires_grad_(False)
        self.rest = nn.ModuleList([stages[2][1:], nn.Sequential(*stages[3:5]), stages[5]])

    def trim(self) -> None:
        """Drop the last stage's later blocks, and freeze the gates. Both hold many weights."""
        last = self.rest[-1]
        assert isinstance(last, nn.Sequential)
        del last[1:]
        for module in self.modules():
            if isinstance(module, _SqueezeExcite):
                module.requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        if self.training and pixels.is_cpu:  # One image's large maps fit in the processor's cache.
            each = map(self.frozen, pixels.split(1))
            maps = [torch.cat(same) for same in zip(*each, strict=True)]
        else:
            maps = self.frozen(pixels)
        for stage in self.rest:
            maps.append(stage(maps[-1]))
        return maps

    def frozen(self, pixels: Tensor) -> list[Tensor]:
        first = self.first(pixels.contiguous(memory_format=torch.channels_last))
        second = self.second(first)
        return [first, second, self.third(second)]


def load_mobilenet(session: Session) -> MobileNet:
    try:
        config = json.loads(Path(f"{session.base}/config.json").read_bytes())
        given = config.get("pretrained_cfg", config)  # Earlier versions of timm did not nest it.
        normalisation = given.get("mean", IMAGENET[0]), given.get("std", IMAGENET[1])
        backbone = MobileNet(load_file(f"{session.base}/model.safetensors"), normalisation)
        widths = tuple(x.shape[1] for x in backbone(torch.zeros(1, 3, 32, 32)))
        if widths != backbone.widths:
            raise ValueError(f"its widths are {widths}")
    except (OSError, SafetensorError, KeyError, RuntimeError, ValueError) as error:
        reason = f"it is not timm's mobilenetv3_large_100 ({error!r:.200})"
        raise unusable(session, reason) from error
    return backbone
