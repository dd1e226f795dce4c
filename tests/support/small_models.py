"""The trainer's small models, and how one of them learns."""

from coach_trainer.small_models import save_small_owlvit, save_small_sam3  # noqa: F401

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
