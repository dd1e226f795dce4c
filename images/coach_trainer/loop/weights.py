"""`model.pt` and `checkpoint.pt`. Both hold only what training changes, and no pickled code."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from coach_pipeline.contract.errors import ModelError
from coach_pipeline.contract.files import atomically

FORMAT_VERSION = 1


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def save_weights(model: nn.Module, path: Path, **more: Any) -> None:
    weights = {name: value.detach().cpu() for name, value in trainable(model).items()}
    content = io.BytesIO()  # Writing to a file itself, torch hides a full disk in a RuntimeError.
    torch.save({"format_version": FORMAT_VERSION, "weights": weights, **more}, content)
    with atomically(path) as partial:
        partial.write_bytes(content.getbuffer())


def load_weights(model: nn.Module, path: Path) -> dict[str, Any]:
    """Apply saved weights, all or none. Returns all that the file holds."""
    try:
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version, weights = saved["format_version"], saved["weights"]
    except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        raise ModelError(
            f"The run's {path.name} is missing or damaged. Delete it and train again."
        ) from error
    if version > FORMAT_VERSION:
        raise ModelError(f"{path.name} has the newer format version {version}. Upgrade coach.")
    expected = {(name, value.shape) for name, value in trainable(model).items()}
    if unlike := expected ^ {(name, value.shape) for name, value in weights.items()}:
        raise ModelError(
            f"{path.name} does not fit this model: {len(unlike)} tensors are missing, unexpected "
            f"or of another shape, such as {min(unlike)[0]}. Use the parameters of its own run."
        )
    model.load_state_dict(weights, strict=False)
    return saved
