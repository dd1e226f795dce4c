"""`model.pt` and `checkpoint.pt`. Both hold only what training changes, and no pickled code."""

import io
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from coach_pipeline.contract.events import Listener, Warned
from coach_pipeline.contract.migrations import comparable_work
from coach_pipeline.contract.params import differences
from coach_runtime import files
from coach_runtime.errors import ModelError, SettingsError
from coach_runtime.storage import atomically
from coach_trainer.loop import replicas

FORMAT_VERSION = 1


class DamagedWeights(ModelError):
    pass


def copy_weights(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: value.detach().to("cpu", copy=True).contiguous()
        for name, value in _changing(model).items()
    }


def write_weights(folder: Path, weights: dict[str, Tensor]) -> None:
    if not replicas.is_leader():
        return
    with atomically(folder / files.WEIGHTS) as partial:
        partial.write_bytes(_serialise(weights))
    with atomically(folder / files.SAFETENSORS) as partial:
        partial.write_bytes(
            safetensors.torch.save(weights, {"format_version": f"{FORMAT_VERSION}"})
        )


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
    """Load all of the weights into the model or, with a ModelError, none."""
    expected = {(name, value.shape) for name, value in _changing(model).items()}
    if unlike := expected ^ {(name, value.shape) for name, value in weights.items()}:
        raise ModelError(
            f"{origin} does not fit this model: {len(unlike)} tensors are missing, unexpected "
            f"or of another shape, such as {min(unlike)[0]}. Use the parameters of its own run."
        )
    model.load_state_dict(weights, strict=False)


def load_weights(model: nn.Module, path: Path, optional: tuple[str, ...] = ()) -> None:
    """Load a file. It or the model may lack the weights whose names start with `optional`."""
    saved = read_saved(path)["weights"]
    weights = {name: value for name, value in saved.items() if not name.startswith(optional)}
    own = _changing(model)
    weights |= {name: saved.get(name, own[name]) for name in own if name.startswith(optional)}
    apply_weights(model, weights, path.name)


class Checkpoints:
    """A run's last two checkpoints."""

    def __init__(self, folder: Path, emit: Listener) -> None:
        self._last = folder / files.CHECKPOINT
        self._previous = folder / files.PREVIOUS_CHECKPOINT
        self._emit = emit
        self._last_is_whole = False  # A torn one must never replace the one before it.
        self.saved_at = time.monotonic()

    def write(self, weights: dict[str, Tensor], **more: Any) -> None:
        with atomically(self._last) as partial:
            partial.write_bytes(_serialise(weights, **more))  # First, so a full disk moves nothing.
            if self._last_is_whole and self._last.exists():
                self._last.replace(self._previous)
        self._last_is_whole = True
        self.saved_at = time.monotonic()

    def read(self, work: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the newest whole checkpoint, if there is one. It must be of the same `work`."""
        for path, instead in ((self._last, "the one before"), (self._previous, "the start")):
            if not path.exists():
                continue
            try:
                saved = read_saved(path)
            except DamagedWeights:
                instead = instead if self._previous.exists() else "the start"
                message = f"{path.name} is damaged, so training goes back to {instead}."
                self._emit(Warned(message=message))
                continue
            if unlike := differences(comparable_work(saved["work"]), work):
                raise SettingsError(
                    f"{path.name} is from other work: {'; '.join(unlike)}. "
                    "Restore that, or start a new run."
                )
            self._last_is_whole = path == self._last
            return saved
        return None


def _changing(model: nn.Module) -> dict[str, Tensor]:
    """Return the trained parameters, and buffers such as batch norm's running statistics."""
    stored = model.state_dict(keep_vars=True)
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    return trained | {name: value for name, value in model.named_buffers() if name in stored}


def _serialise(weights: dict[str, Tensor], **more: Any) -> bytes:
    content = io.BytesIO()  # Writing to a file itself, torch hides a full disk in a RuntimeError.
    torch.save({"format_version": FORMAT_VERSION, "weights": weights, **more}, content)
    return content.getvalue()
