import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from coach_pipeline import OwlVitParams, SettingsError, TrmParams
from coach_pipeline.defs.instance import open_instance
from coach_pipeline.defs.launch import Launch, Trials
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.sweeps import Search, default_ranges, holds, parse_ranges
from tests.support.helpers import TINY_TRM, coach


def parsed(text):
    (distribution,) = parse_ranges([text], OwlVitParams).values()
    return distribution


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("learning_rate=1e-4..0.01:log", FloatDistribution(1e-4, 0.01, log=True)),
        ("params.weight_decay = 0 .. 1", FloatDistribution(0, 1)),
        ("num_epochs=2..20", IntDistribution(2, 20)),
        ("image_size=256..512", IntDistribution(256, 512, step=32)),
        ("batch_size=1, 2,2", CategoricalDistribution([1, 2])),
        ("moving_average=null,0.99", CategoricalDistribution([None, 0.99])),
        ("vertical_flips=true,no", CategoricalDistribution([True, False])),
    ],
)
def test_a_range_takes_its_parameters_type(text, expected):
    assert parsed(text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("learning_rat=1..2", "Did you mean 'learning_rate'?"),
        ("learning_rate=0.1", "Give KEY=LOW..HIGH"),
        ("learning_rate=1...5", "Give KEY=LOW..HIGH"),
        ("learning_rate=1..2:ln", "Give KEY=LOW..HIGH"),
        ("learning_rate=0,001..0,01", "Bad parameter learning_rate="),
        ("learning_rate=2..1", "lower end first"),
        ("weight_decay=0..1:log", "start above 0"),
        ("num_epochs=1..2.5", "Bad parameter num_epochs="),
        ("image_size=256..512:log", "steps of 32"),
        ("schedule=cosine..linear", "not a number"),
        ("precisions=int8,fp16", "several values"),
    ],
)
def test_a_bad_range_is_refused_before_any_run(text, cause, dataset, home):
    refused = coach("sweep", dataset, "--model=owlvit", "--range", text)
    assert (refused.exit_code, cause in refused.stderr) == (1, True)
    assert not (home / "runs").exists()


@given(st.lists(st.floats(1e-9, 1e3), min_size=2, max_size=2, unique=True), st.booleans())
def test_any_two_ends_are_read_back_exactly(ends, log):
    low, high = sorted(ends)
    assert parsed(f"learning_rate={low!r}..{high!r}{':log' * log}") == FloatDistribution(
        low, high, log
    )


@given(
    st.sampled_from([*OwlVitParams.model_fields, ""]),
    st.lists(
        st.sampled_from([*"0129.,:-e= é", "..", ":log", "null", "true", "64", "inf"]), max_size=7
    ),
)
def test_any_text_is_a_range_of_valid_values_or_is_refused(name, pieces):
    try:
        found = parsed(f"{name}={''.join(pieces)}")
    except SettingsError:
        return
    for value in getattr(found, "choices", None) or (found.low, found.high):
        assert getattr(OwlVitParams(**{name: value}), name) == value


def test_the_default_ranges_hold_the_present_values():
    ranges = default_ranges(params := OwlVitParams(weight_decay=0))
    assert list(ranges) == ["learning_rate"]
    assert holds(ranges["learning_rate"], params.learning_rate)


def test_a_hopeless_trial_is_pruned_a_broken_one_is_skipped_and_none_is_repeated(sudoku, home):
    params = TINY_TRM | {"num_epochs": 25, "learning_rate": 0.01, "early_stop_patience": 0}
    Home().create()
    name, overrides = Home().link(sudoku), {"runner": "local", "params": params}
    ranges = parse_ranges(["learning_rate=0.01,0.011,1e-9,1e30"], TrmParams)
    with open_instance(Home()) as instance:
        trials = Trials(Launch(Home(), instance, name, overrides))
        search = Search(ranges, TrmParams(**params), 0, trials.train, lambda trial: None)
        for rate in (0.011, 1e-9, 1e30):
            search._study.enqueue_trial({"learning_rate": rate})
        winner = search.run(12, at_once=1)
        assert instance.get_runs_count() == 4
    assert [t.state for t in search.trials] == ["finished", "finished", "pruned", "failed"]
    assert search.trials[2].run.record().results["epochs"] < 25
    assert (
        winner.score
        == max(next(iter(t.run.record().results.values())) for t in search.trials[:2])
        > 0
    )
    assert not list(home.glob("runs/*/*/model.onnx"))
