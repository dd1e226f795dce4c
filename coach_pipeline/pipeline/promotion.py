"""Takes a run's model before the gate, and into the registry if it passes."""

from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass

from coach_pipeline.automation.webhook import notify
from coach_pipeline.contract import files
from coach_pipeline.contract.errors import InputError, ModelError, SettingsError
from coach_pipeline.contract.events import Event, Warned
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.home.layout import Home
from coach_pipeline.pipeline import baselines
from coach_pipeline.pipeline.project import Project
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.registry.gate import CurrentModel, Scores, Verdict, find_faults
from coach_pipeline.runtime.model_folder import read_manifest


@dataclass(frozen=True)
class Promotion:
    name: str
    run: Run
    verdict: Verdict
    is_news: bool = True  # Not if the model was current already.

    @property
    def message(self) -> str:
        verdict, run = self.verdict, self.run.folder.name
        faults = " ".join(verdict.faults)
        if verdict.version is None:
            stays = f"Version {verdict.current.version} stays current. " if verdict.current else ""
            return f"Run {run} of {self.name} was not promoted. {stays}{faults}"
        version = f"version {verdict.version} of {self.name}"
        if not self.is_news:
            return f"Run {run} is already current, as {version}."
        forced = f" It was forced past the gate: {faults}" if faults else ""
        return f"Run {run} is now current, as {version}.{forced}"

    def announce(self, home: Home, **more: object) -> str | None:
        """Call the webhook. Returns a warning if that fails."""
        if not self.is_news:
            return None
        verdict = self.verdict
        fields = {"dataset": self.name, "run": self.run.folder.name, "version": verdict.version}
        details = {"reasons": verdict.faults, "scores": verdict.table(), **more}
        return notify(
            home, "promoted" if verdict.version else "refused", self.message, **fields, **details
        )


def promote(project: Project, run: Run, force: bool = False) -> Generator[Event, None, Promotion]:
    registry, manifest = project.registry, read_manifest(run.folder)
    run.require_predictions()
    candidate = Scores.of(find_recipe(manifest.recipe).evaluate(run.folder))
    with ExitStack() as turn:
        yield from project.acquire_device(turn, "the gate")
        base = (yield from baselines.score_untuned(run, project.context)).scores
        while True:
            number, known = registry.current_number(), registry.find(manifest)
            if known and known == number:
                verdict = Verdict(candidate=candidate, base=base, version=number)
                verdict.write(run.folder / files.VERDICT)
                return Promotion(project.name, run, verdict, is_news=False)
            rival = (yield from _score_current(project, number, run)) if number else None
            faults = list(find_faults(candidate, base, rival, project.settings))
            if known and registry.was_rolled_back(known):
                faults.append(f"It is version {known}, which was rolled back.")
            verdict = Verdict(candidate=candidate, base=base, current=rival, faults=faults)
            with registry.locked():
                if registry.current_number() != number:
                    continue  # Someone switched it meanwhile, so that is the one to match.
                if force or not faults:
                    verdict.version = known or registry.add(run.folder, verdict)
                    registry.switch(verdict.version, "promote")
            verdict.write(run.folder / files.VERDICT)
            return Promotion(project.name, run, verdict)


def _score_current(project: Project, number: int, run: Run) -> Generator[Event, None, CurrentModel]:
    title, folder = f"version {number}", project.registry.path(number)
    when_promoted, now = project.registry.version(number).verdict.candidate, None
    try:
        now = (yield from baselines.score_model(title, folder, run, project.context)).scores
    except (InputError, ModelError, SettingsError) as error:
        yield Warned(message=f"Version {number} cannot be scored on this dataset: {error}")
    return CurrentModel(version=number, when_promoted=when_promoted, now=now)
