"""SAM 3 at full size with random weights: one Light step, export and inference.

Usage: python -m benchmarks.sam3_full_size. It needs about 8 GB of disk. Scores mean nothing here.
"""

import multiprocessing
import tempfile
from pathlib import Path

from benchmarks.measure import measured
from coach_pipeline import (
    CocoRoboflow,
    Finished,
    ImagePrompt,
    OwlVit,
    RunContext,
    Sam3,
    Sam3Params,
    Trainer,
)
from coach_pipeline.contract.events import Started
from coach_pipeline.datasets.synthetic import write_synthetic_scratches
from coach_pipeline.training import base_weights

PROMPTS = ["scratch", "pit", "dent", "crack", "rust"]


def save_random_base(folder: Path) -> None:
    import torch
    from transformers import AutoTokenizer, Sam3Config
    from transformers.models.sam3.modeling_sam3 import Sam3Model

    torch.manual_seed(0)
    model = Sam3Model(Sam3Config())
    print(f"Parameters: {model.num_parameters():,}", flush=True)
    model.save_pretrained(folder)
    # OWL-ViT's is the same CLIP vocabulary, and is not gated.
    clip = base_weights.resolve(str(OwlVit.base_model)).folder
    AutoTokenizer.from_pretrained(str(clip)).save_pretrained(folder)


def main(scratch: Path) -> None:
    # In a process of its own, so that its memory is not counted below.
    builder = multiprocessing.get_context("spawn").Process(
        target=save_random_base, args=[scratch / "base"]
    )
    builder.start()
    builder.join()
    write_synthetic_scratches(scratch / "data", train=2, valid=1)
    dataset, run = CocoRoboflow.validate(scratch / "data"), scratch / "run"
    params = Sam3Params(checkpoint=str(scratch / "base"), num_epochs=1, precisions=[])
    events = iter(
        Trainer().train(Sam3, dataset, RunContext(run, cache_dir=scratch / "cache"), params)
    )

    next(event for event in events if isinstance(event, Started))
    with measured() as cost:
        results = next(event for event in events if isinstance(event, Finished)).results
    print(f"LoRA parameters: {results['trained_parameters']:,}")
    print(f"Training (loading, features of 3 images, one step, validation): {cost}")
    print(f"  the step alone, on 2 images: {results['step_seconds_mean']:.0f} s", flush=True)
    with measured() as cost:
        next(event for event in events if "Choosing thresholds" in getattr(event, "message", ""))
    del events
    print(f"Export (PyTorch's reference, the graph, the parity check): {cost}")
    print(f"  model.onnx_data: {(run / 'model.onnx_data').stat().st_size / 1e9:.2f} GB", flush=True)

    model, image = Sam3.load(run), min(scratch.glob("data/valid/*.jpg"))
    print(f"Provider: {model.provider}")
    for prompts in (PROMPTS[:1], PROMPTS):
        with measured() as cost:
            found = model.infer(ImagePrompt(image, prompts, min_confidence=0))
        print(f"Inference, {len(prompts)} prompt(s), {len(found)} masks: {cost}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
