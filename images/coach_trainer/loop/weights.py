"""`model.pt` and `checkpoint.pt`. Both hold only what training changes, and no pickled code."""

import io
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from coach_runtime import files
from coach_runtime.errors import ModelError
from coach_runtime.storage import atomically

FORMAT_VERSION = 1


class DamagedWeights(ModelError):
    pass


def _changing(model: nn.Module) -> dict[str, Tensor]:
    """The trained parameters, and buffers such as batch norm's running statistics."""
    stored = model.state_dict(keep_vars=True)
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    return trained | {name: value for name, value in model.named_buffers() if name in stored}


def copy_weights(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: value.detach().to("cpu", copy=True).contiguous()
        for name, value in _changing(model).items()
    }


def serialise(weights: dict[str, Tensor], **more: Any) -> bytes:
    content = io.BytesIO()  # Writing to a file itself, torch hides a full disk in a RuntimeError.
    torch.save({"format_version": FORMAT_VERSION, "weights": weights, **more}, content)
    return content.getvalue()


def write_bytes(path: Path, content: bytes) -> None:
    with atomically(path) as partial:
        partial.write_bytes(content)


def write_weights(folder: Path, weights: dict[str, Tensor]) -> None:
    write_bytes(folder / files.WEIGHTS, serialise(weights))
    content = safetensors.torch.save(weights, {"format_version": str(FORMAT_VERSION)})
    write_bytes(folder / files.SAFETENSORS, content)


def read_saved(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the archive's checksums.
                raise zipfile.BadZipFile
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version = saved["format_version"]
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # Damage can surface in zipfile, pickle or torch as almost anything.
        raise DamagedWeights(
            f"The run's {path.name} is missing or damaged. Delete it and train again."
        ) from error
    if version > FORMAT_VERSION:
        raise ModelError(f"{path.name} has the newer format version {version}. Upgrade coach.")
    return saved


def apply_weights(model: nn.Module, weights: dict[str, Tensor], origin: str) -> None:
    """All or none."""
    expected = {(name, value.shape) for name, value in _changing(model).items()}
    if unlike := expected ^ {(name, value.shape) for name, value in weights.items()}:
        raise ModelError(
            f"{origin} does not fit this model: {len(unlike)} tensors are missing, unexpected "
            f"or of another shape, such as {min(unlike)[0]}. Use the parameters of its own run."
        )
    model.load_state_dict(weights, strict=False)


def load_weights(model: nn.Module, path: Path, optional: tuple[str, ...] = ()) -> None:
    """Either the model or the file may lack the weights whose names start with `optional`."""
    saved = read_saved(path)["weights"]
    weights = {name: value for name, value in saved.items() if not name.startswith(optional)}
    own = _changing(model)
    weights |= {name: saved.get(name, own[name]) for name in own if name.startswith(optional)}
    apply_weights(model, weights, path.name)
