"""The true architectures at a small size, with random weights, saved as transformers saves them."""

import json
import string

import torch
from safetensors.torch import load_file, save_file
from transformers import CLIPTokenizer, OwlViTConfig, OwlViTForObjectDetection, Sam3Config
from transformers.models.sam3.modeling_sam3 import Sam3Model

CHARACTERS = string.ascii_lowercase + string.digits + "!_-"
TOKENS = [*CHARACTERS, *(f"{c}</w>" for c in CHARACTERS), "<|startoftext|>", "<|endoftext|>"]
TEXT = {
    "vocab_size": len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "bos_token_id": len(TOKENS) - 2,
    "eos_token_id": len(TOKENS) - 1,
}


def save_tokenizer(folder):
    """One token for each character."""
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)


def save_small_owlvit(folder, width=64):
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


def small_sam3_config():
    detr = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "dropout": 0.0}
    backbone = {
        "model_type": "sam3_vit_model",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 224,
        "pretrain_image_size": 210,
        "window_size": 8,
        "global_attn_indexes": [1],
    }
    return Sam3Config(
        vision_config={"backbone_config": backbone, "fpn_hidden_size": 64},
        text_config={**TEXT, "model_type": "clip_text_model", "max_position_embeddings": 32},
        geometry_encoder_config={**detr, "num_layers": 1},
        detr_encoder_config={**detr, "num_layers": 1},
        detr_decoder_config={**detr, "num_layers": 2, "num_queries": 12},
        mask_decoder_config={"hidden_size": 64, "num_attention_heads": 4},
    )


def save_small_sam3(folder):
    """Laid out like facebook/sam3: the detector inside a video model, beside a tracker."""
    torch.manual_seed(0)
    model = Sam3Model(small_sam3_config())
    # transformers' start, 0.02 everywhere, suits wide layers; in narrow ones the signal dies.
    for layer in model.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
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


# With no pre-training to build on, the small SAM 3 needs every adapter and a high rate.
# Its masks depend on the order of the examples: another order reached mask AP50 0.5, not 1.0.
SAM3_MEMORISES = {
    "lora_preset": "full",
    "lora_rank": 32,
    "lora_alpha": 32,
    "learning_rate": 3e-3,
    "num_epochs": 100,
    "gradient_checkpointing": False,
}
