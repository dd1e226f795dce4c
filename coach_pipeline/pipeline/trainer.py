"""The pipeline from Python, with no Dagster."""

import os
import threading
from pathlib import Path
from typing import Any

from coach_pipeline.contract.events import Listener, ignore
from coach_pipeline.contract.params import BaseParams
from coach_pipeline.execution.context import RunContext
from coach_pipeline.execution.event_stream import EventStream
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.pipeline import goals, training
from coach_pipeline.pipeline.active_run import ActiveRun
from coach_pipeline.pipeline.evaluation import Evaluation, evaluate
from coach_pipeline.pipeline.export import export
from coach_pipeline.pipeline.predictions import predict
from coach_pipeline.pipeline.promotion import Promotion, promote
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.recipes.legacy import Trainable, as_recipe
from coach_pipeline.registry.gate import GateRules
from coach_pipeline.registry.versions import Registry
from coach_pipeline.tasks.base import Dataset

Folder = str | os.PathLike[str]


class Trainer:
    _rules = GateRules()
    _recipe: AnyRecipe | None = None  # The last one trained, which need not be registered.

    def __init__(self, **settings: Any) -> None:
        """The settings are coach.yaml's for evaluation and the gate, such as `goal`."""
        self._rules = GateRules(**settings)

    def train(
        self,
        recipe: Trainable,
        dataset: Dataset,
        context: RunContext,
        params: BaseParams | None = None,
    ) -> EventStream:
        """Train and export as the events are consumed. At their end, the run folder is a model.

        A run that was stopped goes on from its checkpoint. A failure raises a CoachError.
        """
        chosen = self._recipe = as_recipe(recipe)

        def work(emit: Listener, stop: threading.Event) -> None:
            if self._rules.rules.as_fields():
                chosen.task.check_rules(dataset, self._rules.rules)
            plan = training.make_plan(
                chosen, dataset, context, params or chosen.params_type(), emit
            )
            active = self._activate(context, chosen)
            active.emit, active.stop, active.compares = emit, stop, False
            with active.run.locked():
                pass  # A folder that is taken is refused now, not after a wait for the device.
            with active.working_on("training"):
                training.train(active, plan)
                has_a_goal = not self._rules.model_fields_set.isdisjoint(goals.LASTING)
                manifest = export(active, keeps_thresholds=not has_a_goal)
                if "thresholds" in manifest.fields:  # Then valid has been inferred already.
                    predict(active, manifest)

        return EventStream(work)

    def evaluate(self, context: RunContext, registry: Folder | None = None) -> Evaluation:
        """Score the run's model and write its report, beside the registry's current model."""
        known = Registry(Path(registry).absolute()) if registry else None
        return evaluate(self._activate(context, registry=known))

    def promote(
        self,
        context: RunContext,
        registry: Folder,
        *,
        force: bool = False,
        reason: str | None = None,
    ) -> Promotion:
        """Make the run's model `current` in that folder, if it passes the gate."""
        known = Registry(Path(registry).absolute())
        return promote(self._activate(context, registry=known), known, force, reason)

    def _activate(
        self, context: RunContext, recipe: AnyRecipe | None = None, registry: Registry | None = None
    ) -> ActiveRun:
        run = Run(Path(context.run_dir).resolve())
        if not recipe:
            name = run.record().job.recipe
            recipe = (
                self._recipe if self._recipe and self._recipe.name == name else find_recipe(name)
            )
        # Goals and rules last: the live model's, then the run's own, then this trainer's.
        settings = dict[str, Any]()
        live = registry.live_manifest() if registry else None
        for manifest in filter(None, (live, run.manifest())):
            settings |= goals.recorded(manifest)
        rules = GateRules(**settings | self._rules.model_dump(exclude_unset=True))
        active = ActiveRun(run, recipe, context, rules, registry, run.folder.name, ignore)
        active.compares = self._rules.compare
        return active
