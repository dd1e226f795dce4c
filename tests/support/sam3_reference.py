"""transformers' own processor, model and post-processing on a tuned run. It uses none of coach.

Usage: sam3_reference.py BASE RUN OUT.pt PROMPT IMAGE...
"""

import json
import sys
import types
from pathlib import Path

# The processor needs only torchvision's transforms, not its operators, which a CPU torch lacks.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("unused")

import numpy as np  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402
from transformers import AutoTokenizer, Sam3ImageProcessor, Sam3Model, Sam3Processor  # noqa: E402

base, run, out, prompt, *paths = sys.argv[1:]
torch.set_grad_enabled(False)
model = Sam3Model.from_pretrained(base).eval()
params = json.loads(Path(run, "job.json").read_text())["params"]
tuned = torch.load(Path(run, "model.pt"))["weights"]
for name, down in tuned.items():
    if ".lora_A." in name:
        layer = model.get_submodule(name.removeprefix("net.").split(".lora_A.")[0])
        up = tuned[name.replace("lora_A", "lora_B")]
        layer.weight += params["lora_alpha"] / params["lora_rank"] * up @ down

side = model.config.image_size
processor = Sam3Processor(
    Sam3ImageProcessor(size={"height": side, "width": side}), AutoTokenizer.from_pretrained(base)
)
results = []
for path in paths:
    inputs = processor(images=Image.open(path), text=prompt, return_tensors="pt")
    sizes = inputs["original_sizes"].tolist()
    # torchvision and Pillow round differently, so that is compared by itself, and not passed on.
    resized = np.array(Image.open(path).resize((side, side), Image.Resampling.BILINEAR))
    pixels = processor.image_processor(resized, do_resize=False, return_tensors="pt").pixel_values
    grey_levels = (inputs.pixel_values - pixels).abs() * 127.5
    assert grey_levels.max() < 2.01, path
    inputs["pixel_values"] = pixels
    results += processor.post_process_instance_segmentation(
        model(**inputs), threshold=0.3, target_sizes=sizes
    )
torch.save(results, out)
