"""Loads base weights, whole or not at all, and gives them pixels as they take them."""

import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import Tensor

from coach_runtime import files
from coach_runtime.errors import ModelError
from coach_runtime.storage import atomically
from coach_trainer.job import Session

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Model = TypeVar("Model", bound="PreTrainedModel")
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # Means and standard deviations.


def unusable(session: Session, reason: str) -> ModelError:
    source = session.job.base.source if session.job.base else "the checkpoint"
    return ModelError(
        f"Cannot use {source} as {session.job.recipe} weights: {reason}. Set `checkpoint` to a "
        f"folder with safetensors of this architecture, or unset it for the base model."
    )


def load_pretrained(architecture: type[Model], session: Session) -> Model:
    """Return the frozen model. transformers would fill a missing tensor at random, and warn."""
    try:
        loaded: Any = architecture.from_pretrained(
            str(session.base),
            dtype=torch.float32,
            use_safetensors=True,
            local_files_only=True,
            use_kernels=False,  # Or on CUDA it downloads some from the hub.
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # To be reported below, with the rest.
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise unusable(session, f"{error!s:.300}") from error
    model, report = loaded
    faults = []
    for kind in ("missing", "unexpected", "mismatched"):
        if keys := report[f"{kind}_keys"]:
            faults.append(f"{len(keys)} {kind} keys, such as {min(map(str, keys))}")
    if faults:
        raise unusable(session, "; ".join(faults))
    frozen: Model = model.requires_grad_(False).eval()
    return frozen


def load_tokenizer(session: Session, length: int) -> Tokenizer:
    """Return the base's tokenizer, set to pad to `length` and never to cut."""
    from transformers import AutoTokenizer  # It takes seconds, and not every recipe needs it.

    try:
        wrapper = AutoTokenizer.from_pretrained(str(session.base), local_files_only=True)
    except (OSError, ValueError) as error:
        raise unusable(session, f"its tokenizer does not load ({error!s:.300})") from error
    tokenizer: Tokenizer = wrapper.backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.enable_padding(
        length=length, pad_id=wrapper.pad_token_id, pad_token=wrapper.pad_token
    )
    return tokenizer


def pass_on_licence(session: Session) -> None:
    """Copy the base's licence into the run, since a tuned model is a derivative of it."""
    licences = sorted(session.base.glob("LICEN[SC]E*")) if session.base else []
    if licences:
        with atomically(session.run / files.BASE_LICENCE) as partial:
            shutil.copyfile(licences[0], partial)
        session.announce(files.BASE_LICENCE)


def normalise(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Turn uint8 (batch, height, width, 3) into a network's float (batch, 3, height, width)."""
    shift, scale = (255 * torch.tensor(values, device=images.device) for values in (mean, std))
    # Cast first: TensorRT takes uint8 only as a graph's input.
    return (images.float().permute(0, 3, 1, 2) - shift[:, None, None]) / scale[:, None, None]
