"""The true architectures at a small size, with random weights, for checks that download nothing.

Each imports transformers only as it needs it, since that takes seconds.
"""

import json
import string
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from coach_trainer.job import Session

CHARACTERS = string.ascii_lowercase + string.digits + "!_-"
TOKENS = [*CHARACTERS, *(f"{c}</w>" for c in CHARACTERS), "<|startoftext|>", "<|endoftext|>"]
TEXT: dict[str, Any] = {
    "vocab_size": len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "bos_token_id": len(TOKENS) - 2,
    "eos_token_id": len(TOKENS) - 1,
}


def _with_small_base(entry_point: str, save: Callable[[Path], Path], session: Session) -> Any:
    """Build a recipe's trainer half. The weights are seeded, so each process saves the same."""
    base = save(Path(tempfile.mkdtemp(dir=session.cache)))
    return resolve_name(f"coach_trainer.recipes.{entry_point}")(replace(session, base=base))


def save_small_dinov2(folder: Path) -> Path:
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=64, num_hidden_layers=2, num_attention_heads=2)
    Dinov2Model(config).save_pretrained(folder)
    return folder


def save_small_mobilenet(folder: Path) -> Path:
    """Save weights with timm's names, and one block in each stage."""
    torch.manual_seed(0)
    weights = {}

    def add(conv: str, norm: str, outputs: int, inputs: int, kernel: int) -> None:
        filters = torch.randn(outputs, inputs, kernel, kernel)
        weights[f"{conv}.weight"] = filters / kernel / inputs**0.5
        for part, value in {"weight": 1.4, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{part}"] = torch.full([outputs], float(value))

    inputs = 16
    add("conv_stem", "bn1", inputs, 3, 3)
    for stage, outputs in enumerate((16, 24, 40, 80, 112, 160)):
        block = f"blocks.{stage}.0"
        add(f"{block}.conv_pw", f"{block}.bn1", outputs, inputs, 1)
        add(f"{block}.conv_dw", f"{block}.bn2", outputs, 1, 3)
        add(f"{block}.conv_pwl", f"{block}.bn3", outputs, outputs, 1)
        inputs = outputs
    for part in ("reduce", "expand"):
        weights[f"{block}.se.conv_{part}.weight"] = torch.randn(outputs, outputs, 1, 1) / outputs
        weights[f"{block}.se.conv_{part}.bias"] = torch.ones(outputs)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


def save_tokenizer(folder: Path) -> None:
    """Save a tokenizer with one token for each character."""
    from transformers import CLIPTokenizer

    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)


def save_small_owlvit(folder: Path, width: int = 64) -> Path:
    from transformers import OwlViTConfig, OwlViTForObjectDetection

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width}
    vision = {**sizes, "num_hidden_layers": 3}
    config = OwlViTConfig(
        text_config={**TEXT, **sizes, "max_position_embeddings": 16},
        vision_config={**vision, "num_attention_heads": 2, "image_size": 192, "patch_size": 32},
        projection_dim=width,
    )
    model = OwlViTForObjectDetection(config)
    for head in (model.class_head, model.box_head):
        for layer in head.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.reset_parameters()  # transformers' own start saturates every sigmoid.
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_small_sam3(folder: Path, side: int = 224) -> Path:
    """Lay it out like facebook/sam3: the detector inside a video model, beside a tracker."""
    from transformers import Sam3Config
    from transformers.models.sam3.modeling_sam3 import Sam3Model

    detr = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "dropout": 0.0}
    backbone = {
        "model_type": "sam3_vit_model",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": side,
        "pretrain_image_size": 210,
        "window_size": side // 28,
        "global_attn_indexes": [1],
    }
    config = Sam3Config(
        vision_config={"backbone_config": backbone, "fpn_hidden_size": 64},
        text_config={**TEXT, "model_type": "clip_text_model", "max_position_embeddings": 32},
        geometry_encoder_config={**detr, "num_layers": 1},
        detr_encoder_config={**detr, "num_layers": 1},
        detr_decoder_config={**detr, "num_layers": 2, "num_queries": 12},
        mask_decoder_config={"hidden_size": 64, "num_attention_heads": 4},
    )
    torch.manual_seed(0)
    model = Sam3Model(config)
    # transformers' start, 0.02 everywhere, suits wide layers; in narrow ones the signal dies.
    for layer in model.modules():
        if reset := getattr(layer, "reset_parameters", None):
            reset()
    # As after pre-training, features vary smoothly with place. Masks need that to tell twins apart.
    places = torch.nn.functional.interpolate(torch.randn(1, 64, 3, 3), 15, mode="bilinear")
    model.vision_encoder.backbone.embeddings.position_embeddings.data = places.flatten(2).mT * 0.3
    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    weights = {f"detector_model.{name}": value.clone() for name, value in weights.items()}
    weights |= {f"tracker_{part}.weight": torch.zeros(1) for part in ("model", "neck")}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    detector = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({"model_type": "sam3_video", "detector_config": detector})
    )
    (folder / "LICENSE").write_text("The licence of the base model.\n")
    save_tokenizer(folder)
    return folder


# The trainer halves that `coach doctor` rehearses with.
compact = partial(_with_small_base, "compact.recipe:recipe", save_small_mobilenet)
anomaly = partial(_with_small_base, "anomaly:AnomalyTrainer", save_small_dinov2)
classifier = partial(_with_small_base, "classifier:ClassifierTrainer", save_small_dinov2)
owlvit = partial(_with_small_base, "owlvit:recipe", save_small_owlvit)
sam3 = partial(_with_small_base, "sam3.model:recipe", save_small_sam3)
