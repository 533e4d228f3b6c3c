import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kiln.core.evaluation.checks import Check, Decision
from kiln.core.evaluation.findings import Findings
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.gate import judge
from kiln.core.evaluation.quality import Quality, Scores, compare
from kiln.core.evaluation.suite import Comparison
from kiln.core.evaluation.task_scores import TaskFigure
from kiln.core.numerics.intervals import Interval
from kiln.core.recipe import Gate

LIMITS = Gate(max_perplexity_ratio=1.05, min_top1_agreement=0.9)


@pytest.mark.parametrize(
    ("ratio", "agreement", "broken"),
    [
        (1.05, 0.9, []),
        (1.06, 0.95, ["perplexity ratio is 1.06, but must be at most 1.05 (gate.max_perplexity_ratio)"]),
        (0.9, 0.5, ["top-1 agreement is 0.5, but must be at least 0.9 (gate.min_top1_agreement)"]),
        (math.nan, 0.95, ["perplexity ratio is nan, but must be at most 1.05 (gate.max_perplexity_ratio)"]),
    ],
)
def test_a_failure_names_each_figure_and_its_limit(ratio, agreement, broken):
    decision = judge(Findings({"fixed": Comparison(Quality(100, 10, 10 * ratio, ratio, agreement), [], None)}), LIMITS)
    assert decision.verdict == ("fail" if broken else "pass")
    assert decision.reasons == broken if broken else len(decision.reasons) == 2


def test_quality_by_hand():
    quality = compare(Scores([math.log(1 / 2), math.log(1 / 8)], [5, 6]), Scores([math.log(1 / 6)] * 2, [5, 7]))
    assert (quality.original_perplexity, quality.perplexity_ratio) == pytest.approx((4, 1.5))
    assert quality.top1_agreement == 0.5


@given(st.lists(st.tuples(st.floats(-9999, 0), st.floats(-9999, 0)), min_size=1))
def test_figures_stay_finite_however_bad_the_model(pairs):
    original, candidate = (Scores(list(column), [0] * len(pairs)) for column in zip(*pairs, strict=True))
    assert math.isfinite(compare(original, candidate).perplexity_ratio)
    assert compare(original, original).perplexity_ratio == 1


@pytest.mark.parametrize(
    ("bound", "interval", "verdict"),
    [
        ("at most", (0.8, 1.0), "pass"),
        ("at most", (0.8, 1.1), "inconclusive"),
        ("at most", (1.01, 1.2), "fail"),
        ("at least", (1.0, 1.2), "pass"),
        ("at least", (0.7, 1.1), "inconclusive"),
        ("at least", (0.8, 0.99), "fail"),
    ],
)
def test_an_interval_across_the_limit_is_inconclusive(bound, interval, verdict):
    assert Check("figure", sum(interval) / 2, bound, 1, interval).verdict == verdict


def test_nothing_passes_unjudged_or_on_the_wrong_backend():
    assert judge(Findings(), Gate()).verdict == "inconclusive"
    sound = Findings({"fixed": Comparison(Quality(100, 10, 10, 1, 1), [], None)})
    assert judge(sound, Gate(require_backend="hpu"), "hpu").verdict == "pass"
    decision = judge(sound, Gate(require_backend="hpu"), "cpu")
    assert decision.verdict == "inconclusive" and "must be hpu" in decision.reasons[0]


FAITHFUL, UNSURE, UNFAITHFUL = (Check("KL", 0.5, "at most", limit, (0.4, 0.6)) for limit in (1, 0.5, 0.1))
SLOWER = Check("slowdown", 2, "at most", 1, subject="speed", question="replace")
NEW_MODEL, BACKEND = Gap("source", "other weights"), Gap("backend", "must be hpu", "faithful")


@pytest.mark.parametrize(
    ("checks", "gaps", "answers", "waits"),
    [
        ([FAITHFUL], [], ("pass", "pass", "pass"), False),
        ([FAITHFUL], [NEW_MODEL], ("inconclusive", "pass", "inconclusive"), True),
        ([FAITHFUL, SLOWER], [NEW_MODEL], ("fail", "pass", "fail"), False),
        ([UNSURE], [NEW_MODEL], ("inconclusive", "inconclusive", "inconclusive"), False),
        ([UNFAITHFUL], [NEW_MODEL], ("fail", "fail", "inconclusive"), False),
        ([FAITHFUL], [NEW_MODEL, BACKEND], ("inconclusive", "inconclusive", "inconclusive"), False),
        ([], [NEW_MODEL], ("inconclusive", "inconclusive", "inconclusive"), False),
    ],
)
def test_only_what_is_faithful_and_has_failed_nothing_waits_for_a_person(checks, gaps, answers, waits):
    decision = Decision(tuple(checks), tuple(gaps))
    assert (decision.verdict, decision.answer("faithful"), decision.answer("replace")) == answers
    assert decision.waits == waits


@pytest.mark.parametrize(
    ("drop", "verdict", "waits"), [(-0.1, "pass", False), (0, "inconclusive", True), (0.1, "fail", False)]
)
def test_tasks_that_cannot_tell_two_models_apart_leave_it_to_a_person(drop, verdict, waits):
    task = TaskFigure("gsm8k", 500, 0.5, 0.5 - drop, Interval(drop, drop - 0.04, drop + 0.04))
    sound = {"fixed": Comparison(Quality(100, 10, 10, 1, 1), [], None)}
    decision = judge(Findings(sound, champion_tasks=[task]), Gate())
    assert (decision.verdict, decision.waits) == (verdict, waits)
