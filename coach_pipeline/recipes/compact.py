"""A small detector and segmenter with fixed classes, which trains on a CPU in minutes."""

from coach_pipeline.contract.recipes.compact import CompactParams
from coach_pipeline.recipes.base import Recipe, TrainerImage
from coach_pipeline.tasks.detection.task import DETECTION
from coach_runtime.models.dense_detector import DenseDetector

Compact = RECIPE = Recipe(
    "compact",
    DETECTION,
    CompactParams,
    TrainerImage("coach_trainer.recipes.compact.recipe:recipe"),
    DenseDetector,
    revision=2,
    base_model="timm/mobilenetv3_large_100.ra_in1k",
    has_untuned=False,
    cpu_processes=2,  # Its operators are too small for threads to share well.
    gpu_params={"preset": "best", "batch_size": 8},
)
