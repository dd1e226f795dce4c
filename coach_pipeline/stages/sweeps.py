"""Searches for good parameters. Optuna chooses and prunes; the caller runs each trial."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from coach_pipeline.contract.events import Epoch, Event
from coach_pipeline.contract.params import Params
from coach_pipeline.training.run_folder import Run
from coach_runtime.errors import CoachError, Interrupted, SettingsError, TrainingError

Ranges = dict[str, BaseDistribution]
_FORMS = "Give KEY=LOW..HIGH, KEY=LOW..HIGH:log or KEY=A,B,C."
_REACH = 5  # A default range is from a fifth of the present value to five times it.
_UNGUIDED_TRIALS = 4  # Drawn at random, before there is enough to learn from.
_UNPRUNED_TRIALS = 2
_UNPRUNED_EPOCHS = 2
_MAX_REPEATS = 50  # In a row. Then the ranges hold nothing new.


def parse_ranges(texts: Sequence[str], kind: type[Params]) -> Ranges:
    """Parse the texts of `--range`. Each value is checked as the parameter itself would be."""
    ranges: Ranges = {}
    for text in texts:
        key, _, values = text.partition("=")
        name = key.strip().removeprefix("params.")
        try:
            if name in ranges:
                raise SettingsError(f"{name} has a range already.")
            ranges[name] = _parse(name, values, kind)
        except SettingsError as error:
            raise SettingsError(f"--range {text!r:.80}: {error}") from None
    return ranges


def default_ranges(params: Params) -> Ranges:
    """Return ranges that change no frozen feature, so that every trial finds the cache warm."""
    present = {"learning_rate": params.learning_rate, "weight_decay": params.weight_decay}
    return {
        name: FloatDistribution(value / _REACH, value * _REACH, log=True)
        for name, value in present.items()
        if value
    }


def holds(distribution: BaseDistribution, value: Any) -> bool:
    if isinstance(distribution, FloatDistribution | IntDistribution):
        return value is not None and bool(distribution.low <= value <= distribution.high)
    return isinstance(distribution, CategoricalDistribution) and value in distribution.choices


def _parse(name: str, text: str, kind: type[Params]) -> BaseDistribution:
    if "," in text:
        return CategoricalDistribution(
            list(dict.fromkeys(_value(name, part, kind) for part in text.split(",")))
        )
    span, colon, scale = text.partition(":")
    if span.count("..") != 1 or "..." in span or (colon and scale.strip() != "log"):
        raise SettingsError(_FORMS)
    low, high = (_value(name, part, kind) for part in span.split(".."))
    if not {type(low), type(high)} <= {int, float}:
        raise SettingsError(f"{name} is not a number. List its choices, as KEY=A,B,C.")
    if low >= high:
        raise SettingsError("Give the lower end first, and two that differ.")
    if colon and low <= 0:
        raise SettingsError("A log range must start above 0.")
    if isinstance(low, float):
        return FloatDistribution(low, high, log=bool(colon))
    limits = kind.model_fields[name].metadata
    step = next((limit.multiple_of for limit in limits if hasattr(limit, "multiple_of")), 1)
    if colon and step != 1:
        raise SettingsError(f"{name} goes in steps of {step}, so leave out :log.")
    return IntDistribution(low, high, log=bool(colon), step=step)


def _value(name: str, text: str, kind: type[Params]) -> Any:
    given = None if text.strip().lower() in ("null", "none") else text.strip()
    value = kind.model_validate({name: given}).model_dump(mode="json")[name]
    if isinstance(value, list | dict):
        raise SettingsError(f"{name} holds several values, so it cannot be swept. Use --set.")
    return value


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
        self._ranges = ranges
        self._train = train
        self._tell = tell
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
        """Return the winner. The first trial runs alone, since it fills the feature cache."""
        ended = queue.SimpleQueue[BaseException | None]()
        running = 0

        def attempt(asked: optuna.Trial, trial: Trial) -> None:
            try:
                self._attempt(asked, trial)
            except BaseException as error:
                ended.put(error)
            else:
                ended.put(None)

        while True:
            new = self._ask() if running < at_once and len(self.trials) < count else None
            if new:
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
            twin = next((trial for trial in self.trials if trial.params == params), None)
            if not twin:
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
            trial.epochs = event.epoch
            score = next(iter(event.metrics.values()))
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
            trial.state = "failed"
            trial.error = str(error)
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
        finished = [trial for trial in self.trials if trial.state == "finished"]
        if not finished:
            raise TrainingError("No trial ran to its end, so there is no winner. Sweep again.")
        return max(finished, key=lambda trial: trial.score or 0)
