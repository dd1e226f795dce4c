"""The trainer's small models, and how one of them learns."""

from functools import partial

from coach_trainer import small_models

save_small_owlvit = small_models.save_small_owlvit
save_small_sam3 = partial(small_models.save_small_sam3, side=112)

# With no pre-training to build on, the small SAM 3 needs every adapter and a high rate.
SAM3_MEMORISES = {
    "lora_preset": "full",
    "lora_rank": 32,
    "lora_alpha": 32,
    "learning_rate": 3e-3,
    "num_epochs": 75,
    "gradient_checkpointing": False,
}
