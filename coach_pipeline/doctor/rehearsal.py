"""Takes a small model of each recipe through the pipeline's stages, to see which of them work."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from coach_pipeline.contract.events import Listener
from coach_pipeline.contract.params import Params
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.datasets.sudoku import write_sudoku
from coach_pipeline.datasets.synthetic import write_sorted_parts, write_synthetic_scratches
from coach_pipeline.doctor.checks import Finding, attempt
from coach_pipeline.home.gate import GateRules
from coach_pipeline.recipes.base import TrainerImage
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.stages.export import export
from coach_pipeline.stages.training import make_plan, train
from coach_pipeline.tasks.base import predict_timed
from coach_pipeline.training.context import Placement, RunContext, training_device
from coach_pipeline.training.device_queue import acquire_device
from coach_pipeline.training.run_folder import Run
from coach_runtime.errors import CoachError, ModelError
from coach_runtime.models.folder import ModelFolder

_SCRATCHES = partial(write_synthetic_scratches, train=4, valid=2, boldness=3)
_SORTED = partial(write_sorted_parts, count=10)
_OF_LOOP: dict[str, Any] = {"num_epochs": 2, "mixed_precision": True}
# Each recipe's dataset and parameters. Its small base is in coach_trainer.small_models.
SMALL: dict[str, tuple[Callable[[Path], None], dict[str, Any]]] = {
    "compact": (_SCRATCHES, {"image_size": 112, "epoch_size": 8}),
    "anomaly": (_SORTED, {"image_size": 112}),
    "classifier": (_SORTED, {"image_size": 112}),
    "owlvit": (_SCRATCHES, {"image_size": 192, "lora_layers": 1}),
    "sam3": (_SCRATCHES, {}),
    "trm": (partial(write_sudoku, train=64, held_out=16), {"batch_size": 32, "layers": 1}),
}


def check_gpu(placement: Placement, emit: Listener) -> Iterator[Finding]:
    """Rehearse every recipe on the GPU."""
    try:
        training_device(RunContext(".", device="cuda", gpus=placement.gpus))
    except CoachError as error:
        yield Finding("gpu", "error", f"There is no GPU to check: {error}")
        return
    # With `auto`, a GPU that ONNX Runtime cannot use fails `infer`, and not the export too.
    auto = placement.model_copy(update={"device": "auto"})
    for name in SMALL:
        folder = Path(tempfile.mkdtemp(prefix="coach-")).resolve()
        findings = list(Rehearsal(name, folder, auto, emit).findings())
        yield from findings
        if findings[-1].status == "ok":  # An error names the log there.
            shutil.rmtree(folder)


class Rehearsal:
    def __init__(
        self, name: str, folder: Path, placement: Placement, emit: Listener, **params: Any
    ) -> None:
        recipe = find_recipe(name)
        if recipe.base_model:
            image = TrainerImage(f"coach_trainer.small_models:{name}")
            recipe = replace(recipe, image=image, base_model=None)
        where = placement.model_dump(include=set(Placement.model_fields))
        context = RunContext(folder / "run", cache_dir=folder / "cache", **where)
        self._active = ActiveRun(
            Run(folder / "run"), recipe, context, GateRules(), None, name, emit, compares=False
        )
        self._data = folder / "data"
        of_loop = _OF_LOOP if issubclass(recipe.params_type, Params) else {}
        self._params = recipe.params_type.model_validate(of_loop | SMALL[name][1] | params)

    def findings(self) -> Iterator[Finding]:
        """Run the stages, up to the first that fails."""
        active = self._active
        with acquire_device(active.context, f"checking {active.name}", active.emit):
            for stage in (self.train, self.export, self.infer):
                finding = attempt(f"{active.name} {stage.__name__}", stage, needed=True)
                yield finding
                if finding.status == "error":
                    return

    def train(self) -> str:
        active = self._active
        SMALL[active.name][0](self._data)
        dataset = active.task.read_dataset(self._data, ReadOptions())
        train(active, make_plan(active.recipe, dataset, active.context, self._params, active.emit))
        record = active.run.record()
        job = record.job
        results = record.results
        if "steps" not in results:
            return f"Fitted to {results['images']} images on {job.device} ({job.runner})."
        if failure := results.get("capture_failure"):
            raise ModelError(f"Capture failed ({failure}). Leave `capture` off.")
        memory = results.get("peak_gpu_memory_gb", results["peak_memory_gb"])
        return (
            f"{results['steps']} steps on {job.processes} x {job.device} ({job.runner}), "
            f"{1000 * results['step_seconds_median']:.0f} ms a step, {memory:.2f} GB at the peak."
        )

    def export(self) -> str:
        manifest = export(self._active)
        for choice in manifest.fields.get("precisions", {}).values():
            for name, scores in choice["scores"].items():
                if set(scores.values()) == {None}:
                    raise ModelError(f"The {name} graph gives NaN. Set `precisions: []`.")
        worst = max(v for k, v in (manifest.parity or {}).items() if k.endswith("_difference"))
        return f"ONNX Runtime is within {worst:.1e} of PyTorch."

    def infer(self) -> str:
        """Run the model on the device that trained it, with no fallback."""
        active = self._active
        folder = ModelFolder.open(active.run.folder)
        model = active.load(active.recipe, folder, "fp32", active.run.job().device)
        unit = active.task.unit
        for _ in range(2):  # The first call tunes the kernels.
            _, speed = predict_timed(active.task.predict, model, active.splits["valid"], unit)
        return f"{speed[f'{unit}_per_second']:.0f} {unit} a second on {speed['provider']}."
