import pytest

from coach_pipeline import Summary
from coach_pipeline.home.gate import CurrentModel, GateRules, conclusion_of, decide
from coach_pipeline.tasks.base import Assessment
from coach_pipeline.tasks.scores import Estimate, Mistakes, Objection, Scores


def scores(ap, mask_ap=None, **classes):
    overall = {"ap": ap} | ({"mask_ap": mask_ap} if mask_ap else {})
    return Scores(overall=overall, per_class=classes or {"a": ap, "b": ap}, has_masks=bool(mask_ap))


def decision(candidate, base=0.1, current=None, objections=(), **rules):
    assessment = Assessment(Summary(), candidate, list(objections))
    decided = decide(assessment, GateRules(**rules), scores(base), current)
    verdict = conclusion_of(assessment, decided)
    assert (verdict.tone == "bad") == bool(decided.faults) == bool(decided.advice)
    assert {*decided.faults, *decided.advice} <= {
        *verdict.reasons,
        verdict.next_step,
        *verdict.notes,
    }
    return decided


def current(now, **more):
    return CurrentModel(version=1, when_promoted=scores(0.5), now=now, **more)


@pytest.mark.parametrize(
    ("candidate", "now", "fault"),
    [
        (scores(0.5), scores(0.5), None),
        (scores(0.6, a=0.45, b=0.7, new=0.6), scores(0.5), None),
        (scores(0.6, a=None, b=0.6), scores(0.5, a=None, b=0.5), None),
        (scores(0.4999), scores(0.5), "Its AP, 0.4999, is below version 1's 0.5000."),
        (scores(0.6, a=0.44, b=0.76), scores(0.5), "on a, 0.440, is more than 0.05 below"),
        (scores(0.6, b=0.6), scores(0.5, b=0.5), "no longer finds a"),
        (scores(0.6, 0.3), scores(0.5, 0.4), "Its mask AP, 0.300, is below"),
        (scores(0.6), scores(0.5, 0.4), "It gives no masks, as version 1 does."),
        (scores(0.2), scores(0.15), "under 50% of the 0.500"),
        (scores(None), scores(0.5), "not measurable"),
        (scores(0.6), None, "cannot be compared"),
    ],
)
def test_the_gate_gives_each_reason(candidate, now, fault):
    faults = decision(candidate, current=current(now)).faults
    assert [fault in found for found in faults] == ([True] if fault else [])


def judging(escapes, false_rejects, faulty=40, good=60):
    counts = {"escapes": Mistakes(escapes, faulty), "false_rejects": Mistakes(false_rejects, good)}
    return scores(0.5).model_copy(update={"mistakes": counts})


@pytest.mark.parametrize(
    ("candidate", "live", "facts", "fault"),
    [
        (judging(2, 3), judging(2, 0), {}, None),
        (judging(3, 0), judging(2, 0), {}, "passes 3 of 40 faulty parts in all, where version 1"),
        (judging(9, 0, faulty=200), judging(5, 0, faulty=200), {}, None),
        (judging(0, 8), judging(2, 0), {}, "rejects 8 of 60 good parts in all, where version 1"),
        (judging(0, 2, good=10), judging(0, 0, good=10), {}, None),
        (judging(0, 8), judging(2, 0), {"has_other_goals": True}, None),
        (judging(2, 8), judging(2, 0), {"has_other_goals": True}, "rejects 8 of 60"),
        (judging(0, 0), judging(2, 0), {"is_pinned": True}, "undo the threshold"),
    ],
)
def test_verdicts_are_compared_whatever_the_scores(candidate, live, facts, fault):
    decided = decision(candidate, current=current(live, **facts))
    assert [fault in found for found in decided.faults] == ([True] if fault else [])
    assert [row["score"] for row in decided.table()[:2]] == ["escapes", "false_rejects"]


def test_a_first_model_must_beat_the_untuned_one_and_the_floor():
    assert not decision(scores(0.11)).faults
    assert "does not beat the untuned model" in decision(scores(0.1)).faults[0]
    assert decision(scores(0.02), base=0).faults == ["Its AP, 0.020, is under min_score, 0.05."]
    assert not decision(scores(0.02), base=0, min_score=0.01).faults
    assert not decision(scores(-2.0), base=-9.0).faults  # As another package's may score.


def test_a_setting_waives_only_its_own_rule_and_the_report_still_doubts():
    objections = [Objection(kind, "Try.", kind) for kind in ("missed_goal", "missed_class")]
    assert decision(scores(0.5), objections=objections, allow=["missed_goal"]).faults == [
        "missed_class"
    ]
    decided = decision(scores(0.6), current=current(scores(0.5, 0.4)), allow=["lost_masks"])
    verdict = conclusion_of(Assessment(Summary(), decided.candidate), decided)
    assert (decided.faults, verdict.tone, "no masks" in verdict.reasons[0]) == (
        [],
        "unsure",
        True,
    )


@pytest.mark.parametrize(
    ("facts", "advice"),
    [
        ({"lead": Estimate(-0.01, -0.03, 0.01)}, "Label more validation images"),
        ({"lead": Estimate(-0.01, -0.02, -0.005)}, "The data has changed"),
        ({"has_the_same_data": True}, "The data is the same"),
        (
            {"has_the_same_data": True, "other_settings": ["num_epochs is 1, not 9"]},
            "The data is that of version 1, but num_epochs is 1, not 9.",
        ),
    ],
)
def test_the_advice_fits_the_interval_and_what_changed(facts, advice):
    (given,) = decision(scores(0.49), current=current(scores(0.5), **facts)).advice
    assert advice in given
