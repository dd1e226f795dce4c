"""Full-size SAM 3 with random weights, asked five prompts of one image. Scores mean nothing."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.figures import Row, Workplace, timed
from benchmarks.sam3_full_size import PROMPTS, save_random_base
from coach_pipeline import ImagePrompt, Sam3
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.prelabelling import zero_shot_model
from coach_pipeline.stages.project import Project
from coach_runtime.images.decoding import Preprocessing, open_image


def export(folder: Path) -> Path:
    if not (base := folder / "base").joinpath("tokenizer.json").exists():
        save_random_base(base)
    settings = {"model": "sam3", "runner": "local", "params": {"checkpoint": str(base)}}
    model, _ = zero_shot_model(Project(Home(folder / "home"), "none", settings, folder))
    model.manifest.write(model.path)
    return model.path


def measure(place: Workplace) -> Iterator[Row]:
    folder, image = place.folder / "sam3", place.split("valid").samples[0].path
    model = Sam3.load(export(folder))
    provider = model.provider  # Opens the graph before the clock starts.
    ours = timed(partial(model.infer, ImagePrompt(image, PROMPTS, min_confidence=0)))
    del model
    call, reusing = _transformers(folder / "base", image, "cpu" if "CPU" in provider else "cuda")
    five, shown = len(PROMPTS) * call, f"{ours:.3g} s"  # Padded prompts all cost the same.
    yield Row("SAM 3, five prompts", shown, f"5 calls of {call:.3g} s", f"{five / ours:.2f}x", "3x")
    yield Row("The same", shown, f"{reusing:.3g} s, reusing features", f"{reusing / ours:.2f}x")
    shutil.rmtree(folder)


def _transformers(base: Path, image: str, device: str) -> tuple[float, float]:
    import torch
    from transformers import AutoTokenizer
    from transformers.models.sam3.modeling_sam3 import Sam3Model

    model: Any = Sam3Model.from_pretrained(base)
    model, tokenizer = model.to(device).eval(), AutoTokenizer.from_pretrained(base)

    def pixels() -> torch.Tensor:
        square = Preprocessing(size=1008, resample="bilinear").apply(open_image(image))
        return torch.from_numpy(square).to(device).permute(2, 0, 1)[None] / 127.5 - 1

    def ask(prompt: str, **vision: Any) -> None:
        text = tokenizer(prompt, padding="max_length", max_length=32, return_tensors="pt")
        model(**vision or {"pixel_values": pixels()}, **text.to(device)).pred_masks.cpu()

    def ask_all() -> None:
        features = model.get_vision_features(pixel_values=pixels())
        for prompt in PROMPTS:
            ask(prompt, vision_embeds=features)

    with torch.inference_mode():
        reusing = timed(ask_all)
        return timed(partial(ask, PROMPTS[0])), reusing
