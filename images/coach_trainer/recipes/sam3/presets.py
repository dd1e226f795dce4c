"""The layers that each LoRA preset adapts."""

from transformers import Sam3Config

from coach_pipeline.contract.recipes.sam3 import LoraPreset


def adapts_vision(preset: LoraPreset) -> bool:
    return preset in (LoraPreset.STANDARD, LoraPreset.FULL)


def lora_targets(preset: LoraPreset, config: Sam3Config) -> dict[str, int]:
    """Full-path patterns, each with the number of layers that it must match."""
    sizes = config.to_dict()
    vision_depth = sizes["vision_config"]["backbone_config"]["num_hidden_layers"]
    encoder_depth = sizes["detr_encoder_config"]["num_layers"]
    decoder_depth = sizes["detr_decoder_config"]["num_layers"]
    vision = r"vision_encoder\.backbone\.layers\.\d+"
    encoder, decoder = r"detr_encoder\.layers\.\d+", r"detr_decoder\.layers\.\d+"
    decoder_attention = rf"{decoder}\.(self|text_cross|vision_cross)_attn"
    if preset is LoraPreset.MINIMAL:
        return {rf"{decoder_attention}\.[qkv]_proj": decoder_depth * 3 * 3}
    targets = {
        rf"{decoder_attention}\.[qkvo]_proj": decoder_depth * 3 * 4,
        rf"{encoder}\.(self|cross)_attn\.[qkvo]_proj": encoder_depth * 2 * 4,
        r"mask_decoder\.prompt_cross_attn\.[qkvo]_proj": 4,
    }
    if adapts_vision(preset):
        targets[rf"{vision}\.attention\.[qkvo]_proj"] = vision_depth * 4
    if preset is LoraPreset.FULL:
        depth = vision_depth + encoder_depth + decoder_depth
        targets |= {
            rf"({vision}|{encoder}|{decoder})\.mlp\.fc[12]": depth * 2,
            r"detr_decoder\.(box|presence)_head\.layer[123]": 6,
            r"dot_product_scoring\.(text|query)_proj": 2,
            r"mask_decoder\.mask_embedder\.layers\.\d": 3,
        }
    return targets
