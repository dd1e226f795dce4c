"""The promotion stage: a model that passes the gate goes into the registry, and goes live."""

from dataclasses import dataclass
from pathlib import Path

from coach_pipeline.contract.events import Warned
from coach_pipeline.home.gate import Decision
from coach_pipeline.home.layout import Home
from coach_pipeline.home.registry import Registry
from coach_pipeline.home.webhook import EventKind, notify
from coach_pipeline.reporting.page import with_status
from coach_pipeline.reporting.summary import Summary, show, title_of
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.stages.evaluation import evaluate, stored_decision
from coach_pipeline.tasks.scores import Scores
from coach_runtime import files
from coach_runtime.errors import DatasetError, SetupError
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import write_text


@dataclass(frozen=True)
class Promotion:
    name: str
    run_dir: Path
    decision: Decision
    previous: int | None  # The version that was current before.

    @property
    def version(self) -> int | None:
        """What the model now is in the registry. None if it was refused."""
        return self.decision.version

    @property
    def promoted(self) -> bool:
        return self.version is not None

    @property
    def was_live(self) -> bool:
        """Whether the model was current already, so that nothing switched."""
        return self.promoted and self.version == self.previous

    @property
    def reasons(self) -> list[str]:
        """Why the gate refused it, or would have if it had not been forced."""
        return self.decision.faults

    @property
    def report(self) -> Path:
        return self.run_dir / files.REPORT

    @property
    def message(self) -> str:
        run = self.run_dir.name
        reasons = " ".join(self.reasons)
        if not self.promoted:
            stays = f" Version {self.previous} stays current." if self.previous else ""
            advice = " ".join(self.decision.advice)
            return f"Run {run} of {self.name} was not promoted.{stays} {reasons} {advice}"
        why = f"The gate would refuse it: {reasons}" if reasons else self._merits()
        when = "already" if self.was_live else "now"
        return f"Run {run} is {when} current, as version {self.version} of {self.name}. {why}"

    def _merits(self) -> str:
        """Say why the gate let it pass."""
        decision = self.decision
        scores = decision.candidate
        facts = [f"its {title_of(scores.metric)} is {show(scores.score)}"]
        known = [name.replace("_", " ") for name, one in scores.mistakes.items() if one.parts]
        if known and not decision.waived:
            facts.insert(0, f"its {' and '.join(known)} are within the limits")
        if decision.current:
            facts.append(f"it is no worse than version {decision.current.version}")
        allowed = [f"`allow` lets this pass: {reason}" for reason in decision.waived]
        return " ".join([f"It passes the gate: {', and '.join(facts)}.", *allowed])


def promote(
    active: ActiveRun, registry: Registry, force: bool = False, reason: str | None = None
) -> Promotion:
    """Put the run's model before the gate, and make it current if it passes or is forced."""
    active.registry = registry
    active.compares = True
    with active.working_on("the gate"):
        while True:
            previous = registry.current_number()
            decision = _decide(active, force)
            with registry.locked():
                if registry.current_number() != previous:
                    continue  # Someone switched it meanwhile, so that is the one to match.
                known = registry.find(Manifest.read(active.run.folder))
                if force or not decision.faults or (known and known == previous):
                    decision.version = known or registry.next_number()
                promotion = Promotion(active.name, active.run.folder, decision, previous)
                page = _report(active, promotion)
                if decision.version:
                    if not known:
                        registry.add(active.run.folder, decision, page)
                    registry.switch(decision.version, "promote", reason)
            try:
                decision.write(active.path(files.GATE))
                write_text(promotion.report, page)
            except OSError as error:  # What has been decided stands, and the caller must hear it.
                active.emit(Warned(message=f"The run's folder lacks this decision: {error}"))
            return promotion


def _decide(active: ActiveRun, force: bool) -> Decision:
    try:
        return stored_decision(active) or evaluate(active).decision
    except (DatasetError, SetupError) as error:
        metrics = active.run.metrics() if force else {}
        if not metrics:
            raise
        # Its images or base weights may be long gone, and it must still be able to go live.
        tables = {name: rows for name, rows in metrics.items() if isinstance(rows, list)}
        faults = [f"It cannot be evaluated again: {error}"]
        return Decision(candidate=Scores.of(Summary(metrics, tables)), faults=faults)


def _report(active: ActiveRun, promotion: Promotion) -> str:
    if promotion.reasons and promotion.was_live:
        status = f"It was live already, as version {promotion.version}, and stays so."
    elif promotion.promoted:
        how = ", past the gate" if promotion.reasons else ""
        status = f"It went live as version {promotion.version}{how}."
    else:
        stays = f" Version {promotion.previous} stays current." if promotion.previous else ""
        status = f"The gate refused it, so it did not go live.{stays}"
    pages = filter(Path.exists, map(active.path, (files.EVALUATION_PAGE, files.REPORT)))
    return with_status(next((page.read_text("utf-8", "replace") for page in pages), ""), status)


def announce(home: Home, promotion: Promotion, **more: object) -> str | None:
    """Send the gate's decision, unless the model was live already."""
    if promotion.was_live:
        return None
    fields = {
        "dataset": promotion.name,
        "run": promotion.run_dir.name,
        "version": promotion.version,
    }
    details = {"reasons": promotion.reasons, "scores": promotion.decision.table(), **more}
    event: EventKind = "promoted" if promotion.promoted else "refused"
    return notify(home, event, promotion.message, **fields, **details)
