"""DINOv2's patch features, as `anomaly` reads them, with no trainer.

The graph is put together from the weights here. An export would need the trainer's image, which
takes minutes to build, and the first photo must not wait for that.
"""

import json
import math
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from PIL import Image
from safetensors.numpy import load_file

from coach_pipeline.contract.events import Listener
from coach_pipeline.recipes.anomaly import Anomaly
from coach_pipeline.sorting.photos import workers
from coach_pipeline.training.base_weights import resolve
from coach_runtime.models.backend import CPU, open_graph
from coach_runtime.verdicts.frames import Floats

_DEPTHS = (1 / 2, 3 / 4)  # Of the layers that are read.
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32) * 255

_HEADER = '<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]>'
# `$` stands for the layer's prefix. The names with a capital letter are weights.
_LAYER = """
    $before = LayerNormalization <epsilon = {epsilon:e}> ({tokens}, $Norm1, $Norm1Bias)
    $query = MatMul ($before, $Query)
    $key = MatMul ($before, $Key)
    $value = MatMul ($before, $Value)
    $heads = com.microsoft.MultiHeadAttention <num_heads = {heads}> ($query, $key, $value, $Biases)
    $joined = MatMul ($heads, $Out)
    $attention = Add ($joined, $OutBias)
    $middle = Add ({tokens}, $attention)
    $between = LayerNormalization <epsilon = {epsilon:e}> ($middle, $Norm2, $Norm2Bias)
    $wide = MatMul ($between, $Up)
    $active = com.microsoft.BiasGelu ($wide, $UpBias)
    $narrow = MatMul ($active, $Down)
    $change = Add ($narrow, $DownBias)
    $tokens = Add ($middle, $change)
"""


class Backbone:
    def __init__(self, folder: Path, calls: int = 1) -> None:
        """Load the weights in `folder`, for so many `calls` at once."""
        config = json.loads((folder / "config.json").read_bytes())
        weights = load_file(folder / "model.safetensors")
        filters = weights["embeddings.patch_embeddings.projection.weight"]
        self.patch: int = filters.shape[-1]
        self._projection = filters.transpose(2, 3, 1, 0).reshape(-1, len(filters))
        known = weights["embeddings.position_embeddings"][0]
        self._first = weights["embeddings.cls_token"][0] + known[:1]
        self._known = known[1:] + weights["embeddings.patch_embeddings.projection.bias"]
        self._places = lru_cache(8)(self._resample_places)
        self._session = open_graph(_build_graph(config, weights), [CPU], calls)

    def features(self, tiles: NDArray[np.uint8]) -> Floats:
        """Map (down, across, height, width, 3) to (rows, columns, both depths' channels)."""
        down, across, height, width, _ = tiles.shape
        rows = height // self.patch
        columns = width // self.patch
        pixels = ((tiles - _MEAN) / _DEVIATION).reshape(
            -1, rows, self.patch, columns, self.patch, 3
        )
        patches = pixels.swapaxes(2, 3).reshape(down * across, rows * columns, -1)
        tokens = patches @ self._projection + self._places(rows, columns)
        tokens = np.insert(tokens, 0, self._first, axis=1)
        layers = [layer[:, 1:] for layer in self._session.run(None, {"tokens": tokens})]
        joined = np.concatenate([_standardised(layer) for layer in layers], axis=2)
        by_tile = joined.reshape(down, across, rows, columns, -1).swapaxes(1, 2)
        return by_tile.reshape(down * rows, across * columns, -1)

    def _resample_places(self, rows: int, columns: int) -> Floats:
        """Return the position embeddings of a grid of that shape."""
        side = math.isqrt(len(self._known))
        identity = Image.fromarray(np.eye(side, dtype=np.float32))
        down, across = (
            np.asarray(identity.resize((side, count), Image.Resampling.BICUBIC))
            for count in (rows, columns)
        )
        by_row = (down @ self._known.reshape(side, -1)).reshape(rows, side, -1)
        return np.asarray((across @ by_row).reshape(rows * columns, -1))


def load_backbone(emit: Listener) -> Backbone:
    """Load `anomaly`'s base weights, and download them if need be."""
    weights = resolve(str(Anomaly.base_model), emit)
    return Backbone(Path(str(weights.folder)), workers())


def _standardised(features: Floats) -> Floats:
    centred = features - features.mean(axis=-1, keepdims=True)
    return np.asarray(centred / (centred.std(axis=-1, keepdims=True) + 1e-6))


def _build_graph(config: dict[str, float], weights: dict[str, Floats]) -> bytes:
    read = [math.ceil(depth * config["num_hidden_layers"]) - 1 for depth in _DEPTHS]
    settings = {"epsilon": config["layer_norm_eps"], "heads": config["num_attention_heads"]}
    body = ""
    tensors = []
    tokens = "tokens"
    for number in range(max(read) + 1):
        prefix = f"layer{number}_"
        body += _LAYER.format(tokens=tokens, **settings).replace("$", prefix)
        for name, value in _layer_weights(weights, number).items():
            tensors.append(onnx.numpy_helper.from_array(value, prefix + name))
        tokens = f"{prefix}tokens"
    tensor = f"float[tiles, count, {config['hidden_size']}]"
    outputs = ", ".join(f"{tensor} layer{number}_tokens" for number in dict.fromkeys(read))
    model = onnx.parser.parse_model(f"{_HEADER} dinov2 ({tensor} tokens) => ({outputs}) {{{body}}}")
    model.graph.initializer.extend(tensors)
    return bytes(model.SerializeToString())


def _layer_weights(weights: dict[str, Floats], number: int) -> dict[str, Floats]:
    """Return a layer's weights by the graph's names, with its scales folded into them."""

    def of(name: str) -> Floats:
        return weights[f"encoder.layer.{number}.{name}"]

    inputs = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    query, key, value = (of(f"{name}.weight").T for name in inputs)
    return {
        "Norm1": of("norm1.weight"),
        "Norm1Bias": of("norm1.bias"),
        "Query": query,
        "Key": key,
        "Value": value,
        "Biases": np.concatenate([of(f"{name}.bias") for name in inputs]),
        "Out": of("attention.output.dense.weight").T * of("layer_scale1.lambda1"),
        "OutBias": of("attention.output.dense.bias") * of("layer_scale1.lambda1"),
        "Norm2": of("norm2.weight"),
        "Norm2Bias": of("norm2.bias"),
        "Up": of("mlp.fc1.weight").T,
        "UpBias": of("mlp.fc1.bias"),
        "Down": of("mlp.fc2.weight").T * of("layer_scale2.lambda1"),
        "DownBias": of("mlp.fc2.bias") * of("layer_scale2.lambda1"),
    }
