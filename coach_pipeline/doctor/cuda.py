"""The NVIDIA driver, against the CUDA that ONNX Runtime and the trainer's image were built for."""

import re
from contextlib import suppress

from coach_pipeline.training.sources import IMAGES
from coach_runtime.errors import SetupError
from coach_runtime.models.devices import Device, nvidia_smi

# The first driver that runs each major version of CUDA.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
_MIN_CAPABILITY = 7.5  # CUDA 13 compiles for no older card.


def cuda_needs() -> dict[str, int]:
    """Major versions, since a driver runs every minor one."""
    pins = (IMAGES / "requirements" / "cuda.txt").read_text()
    needs = {"the image": int(re.findall(r"^cuda-toolkit==(\d+)", pins, re.MULTILINE)[0])}
    with suppress(ImportError, AttributeError, ValueError):  # Not a GPU build.
        import onnxruntime

        needs["ONNX Runtime"] = int(onnxruntime.cuda_version.partition(".")[0])
    return needs


def driver() -> str:
    try:
        lines = nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader")
    except OSError:
        return "None is installed, and the CPU needs none."
    if not (found := re.match(r"(\d+)\.[\d.]+", " ".join(lines))):
        raise SetupError(f"nvidia-smi names no driver {lines}. Restart the machine, or install it.")
    needs = cuda_needs()
    wanted = " and ".join(f"CUDA {major} for {user}" for user, major in needs.items())
    if int(found[1]) < (
        least := _FIRST_DRIVER.get(max(needs.values()), max(_FIRST_DRIVER.values()))
    ):
        raise SetupError(
            f"Driver {found[0]} is too old to run {wanted}. Install driver {least} or later, or "
            "set device: cpu."
        )
    return f"{found[0]} runs {wanted}."


def capabilities(device: Device) -> str:
    try:
        lines = nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")
    except OSError:
        return "Not known without nvidia-smi."
    used = {gpu: line for gpu, line in enumerate(lines) if str(gpu) in device.gpus}
    for gpu, capability in used.items():
        if re.fullmatch(r"\d+\.\d", capability) and float(capability) < _MIN_CAPABILITY:
            raise SetupError(
                f"GPU {gpu} has compute capability {capability}, and CUDA 13 needs "
                f"{_MIN_CAPABILITY}. Choose another with `gpus`, or set device: cpu."
            )
    return f"Compute capability {', '.join(used.values())}."
