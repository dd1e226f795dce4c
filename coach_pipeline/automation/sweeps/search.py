"""Asks Optuna for trials, runs some at once, and stops those that fall behind."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import optuna
from optuna.trial import TrialState

from coach_pipeline.automation.sweeps.ranges import Ranges, holds
from coach_pipeline.contract.errors import CoachError, Interrupted, TrainingError
from coach_pipeline.contract.events import Epoch, Event
from coach_pipeline.contract.params import Params
from coach_pipeline.execution.run_folder import Run

_UNGUIDED_TRIALS = 4  # Drawn at random, before there is enough to learn from.
_UNPRUNED_TRIALS, _UNPRUNED_EPOCHS = 2, 2
_MAX_REPEATS = 50  # In a row. Then the ranges hold nothing new.


@dataclass
class Trial:
    number: int
    params: dict[str, Any]
    state: Literal["running", "finished", "pruned", "failed"] = "running"
    score: float | None = None  # The best epoch's first metric, on the validation split.
    epochs: int = 0
    seconds: float = 0
    run: Run | None = None
    error: str | None = None


# Trains a trial. It shows each event to the callback, and stops early once that returns True.
Train = Callable[[Trial, Callable[[Event], bool]], Run]


class Search:
    def __init__(
        self, ranges: Ranges, start: Params, seed: int, train: Train, tell: Callable[[Trial], None]
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._ranges, self._train, self._tell = ranges, train, tell
        self._study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=_UNGUIDED_TRIALS),
            pruner=optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, _UNPRUNED_EPOCHS),
        )
        # The first trial has the present settings, so the winner is no worse than they are.
        present = start.model_dump(mode="json")
        self._study.enqueue_trial({n: present[n] for n in ranges if holds(ranges[n], present[n])})
        self.trials: list[Trial] = []

    def run(self, count: int, at_once: int) -> Trial:
        """Returns the winner. The first trial runs alone, since it fills the feature cache."""
        ended, running = queue.SimpleQueue[BaseException | None](), 0

        def attempt(asked: optuna.Trial, trial: Trial) -> None:
            try:
                self._attempt(asked, trial)
            except BaseException as error:
                ended.put(error)
            else:
                ended.put(None)

        while True:
            if running < at_once and len(self.trials) < count and (new := self._ask()):
                if at_once == 1 or len(self.trials) == 1:
                    self._attempt(*new)  # On the main thread, which Ctrl-C reaches.
                else:
                    running += 1
                    threading.Thread(target=attempt, args=new, daemon=True).start()
            elif not running:
                return self._winner()
            elif error := ended.get():
                raise error
            else:
                running -= 1

    def _ask(self) -> tuple[optuna.Trial, Trial] | None:
        for _ in range(_MAX_REPEATS):
            asked = self._study.ask(self._ranges)
            params = asked.params
            if not (twin := next((t for t in self.trials if t.params == params), None)):
                self.trials.append(Trial(len(self.trials) + 1, params))
                return asked, self.trials[-1]
            # With a score, the sampler moves on. With none, it would propose the same again.
            if twin.score is None:
                self._study.tell(asked, state=TrialState.FAIL)
            else:
                self._study.tell(asked, twin.score)
        return None

    def _attempt(self, asked: optuna.Trial, trial: Trial) -> None:
        def falls_behind(event: Event) -> bool:
            if not isinstance(event, Epoch) or event.epoch <= trial.epochs or not event.metrics:
                return False
            trial.epochs, score = event.epoch, next(iter(event.metrics.values()))
            trial.score = score if trial.score is None else max(score, trial.score)
            asked.report(score, event.epoch)
            return event.epoch < event.total_epochs and asked.should_prune()

        self._tell(trial)
        began = time.monotonic()
        try:
            trial.run = self._train(trial, falls_behind)
            with suppress(FileNotFoundError):  # Work that was done before sends no events.
                for event in trial.run.events():
                    falls_behind(event)
        except Interrupted:
            raise
        except CoachError as error:
            if trial.number == 1:  # Most likely the data or the machine, so the rest would too.
                raise
            trial.state, trial.error = "failed", str(error)
            self._study.tell(asked, state=TrialState.FAIL)
        else:
            if trial.run.was_steered or trial.score is None:
                trial.state = "pruned"
                self._study.tell(asked, state=TrialState.PRUNED)
            else:
                trial.state = "finished"
                self._study.tell(asked, trial.score)
        trial.seconds = round(time.monotonic() - began, 1)
        self._tell(trial)

    def _winner(self) -> Trial:
        if not (finished := [trial for trial in self.trials if trial.state == "finished"]):
            raise TrainingError("No trial ran to its end, so there is no winner. Sweep again.")
        return max(finished, key=lambda trial: trial.score or 0)
