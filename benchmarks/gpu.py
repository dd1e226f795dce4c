"""Checks and times training on a GPU, from a bare checkout and with no network.

Usage: python -m benchmarks.gpu [--device cpu] [RECIPE...]. The models are small and random.
"""

import argparse
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from coach_pipeline.doctor.checks import Finding, attempt

PACKAGES = ["torch", "transformers", "peft", "onnx", "onnxscript", "onnxruntime", "tokenizers"]
PACKAGES += ["scipy", "numpy", "PIL", "pydantic", "pycocotools", "yaml"]
RECIPES = ("compact", "anomaly", "classifier", "owlvit", "sam3", "trm")
_FITTED = ("anomaly", "classifier")  # They have no steps to vary.
EPOCHS = 10  # Enough steps for their median to leave out the first, slow ones.
# After the default, which goes through every stage, these are only trained.
VARIANTS: dict[str, dict[str, Any]] = {
    "fp32": {"mixed_precision": False},
    "captured": {"capture": True},
}


def card(device: str) -> Iterator[Finding]:
    """What needs nothing but PyTorch."""
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        yield Finding("card", "error", "PyTorch sees no GPU. Install the driver, or --device cpu.")
        return
    if device == "cuda":
        facts = torch.cuda.get_device_properties()
        name = f"{facts.name}, sm_{facts.major}{facts.minor}, {facts.total_memory / 1e9:.0f} GB"
    else:
        name = f"None: {torch.get_num_threads()} CPU thread(s)"
    yield Finding("card", "ok", name)
    side, repeats = (4096, 50) if device == "cuda" else (256, 3)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        matrix = torch.randn(side, side, device=device, dtype=dtype)
        (matrix @ matrix).sum().item()
        began = time.perf_counter()
        for _ in range(repeats):
            product = matrix @ matrix
        product.sum().item()  # Waits for the card.
        rate = 2 * side**3 * repeats / (time.perf_counter() - began) / 1e12
        yield Finding(f"matmul in {str(dtype).removeprefix('torch.')}", "ok", f"{rate:.3g} TFLOP/s")


def recipe(name: str, device: str, out: Path, quick: bool) -> Iterator[Finding]:
    from coach_pipeline.contract.events import ignore
    from coach_pipeline.doctor.rehearsal import Rehearsal
    from coach_pipeline.training.context import Placement

    # With `auto`, an ONNX Runtime without CUDA still checks the export, on the CPU.
    placement = Placement(runner="local", device="auto" if device == "cuda" else "cpu")
    epochs = {} if quick or name in _FITTED else {"num_epochs": EPOCHS}
    yield from Rehearsal(name, out / name, placement, ignore, **epochs).findings()
    for variant, params in {} if quick or name in _FITTED else VARIANTS.items():
        rehearsal = Rehearsal(name, out / f"{name}-{variant}", placement, ignore, **epochs | params)
        yield attempt(f"{name} train {variant}", rehearsal.train, needed=True)


def findings(names: Sequence[str], device: str, out: Path, quick: bool) -> Iterator[Finding]:
    missing = [package for package in PACKAGES if not find_spec(package)]
    owners = metadata.packages_distributions()
    versions = [f"{o} {metadata.version(o)}" for p in PACKAGES for o in owners.get(p, [])[:1]]
    yield Finding("versions", "ok", ", ".join([f"Python {platform.python_version()}", *versions]))
    lack = f"Not run, for want of {', '.join(missing)}. Install or copy what is missing."
    for finding in [Finding("card", "error", lack)] if "torch" in missing else card(device):
        yield finding
        if finding.status == "error":
            return
    for name in names:
        if missing:
            yield from (Finding(f"{name} {s}", "error", lack) for s in ("train", "export", "infer"))
        else:
            yield from recipe(name, device, out, quick)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES, metavar="RECIPE")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--quick", action="store_true", help="a few steps, and no variants")
    parser.add_argument("--out", type=Path, help="keep the runs in a new folder below this one")
    arguments = parser.parse_args()
    if not set(arguments.recipes) <= set(RECIPES):
        parser.error(f"Choose from: {', '.join(RECIPES)}.")
    # The trainer is a process of its own, and coach need not be installed.
    paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    status, out = 0, Path(tempfile.mkdtemp(prefix="coach-", dir=arguments.out)).resolve()
    for finding in findings(arguments.recipes, arguments.device, out, arguments.quick):
        print(f"{finding.status:<5}  {finding.name:<21} {finding.message}", flush=True)
        status |= finding.status == "error"
    if not (status or arguments.out):  # An error names the log there.
        shutil.rmtree(out)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
