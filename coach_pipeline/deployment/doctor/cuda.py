"""The NVIDIA driver, against the CUDA that ONNX Runtime and the trainer's image were built for."""

import re
import subprocess
from contextlib import suppress

from coach_pipeline.contract.errors import SetupError
from coach_pipeline.execution.sources import IMAGES

# The first driver that runs each major version of CUDA.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}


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
        done = subprocess.run(
            ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"],
            capture_output=True,
            text=True,
            timeout=30,
            check=False,
        )
    except FileNotFoundError:
        return "None is installed, and the CPU needs none."
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"nvidia-smi does not answer ({error}). Restart the machine.") from error
    if not (found := re.match(r"(\d+)\.[\d.]+", done.stdout)):
        said = " ".join((done.stdout + done.stderr).split())[:200]
        raise SetupError(
            f"nvidia-smi said: {said} Restart the machine, or install the driver again."
        )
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
