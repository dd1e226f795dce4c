"""transformers' own processor, model and post-processing on a tuned run. It uses none of coach.

Usage: sam3_reference.py BASE RUN OUT.pt PROMPT IMAGE...
"""

import json
import sys
import types
from pathlib import Path

# The processor needs only torchvision's transforms, not its operators, which a CPU torch lacks.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("unused")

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
    results += processor.post_process_instance_segmentation(
        model(**inputs), threshold=0.3, target_sizes=sizes
    )
torch.save(results, out)
