import random
from dataclasses import replace
from itertools import pairwise

import pytest

from kiln.core.evaluation.gate import speed_checks
from kiln.core.evaluation.loads import Load
from kiln.core.evaluation.slowdown import (
    SpeedRecord,
    slowdowns_from_records,
    slowdowns_side_by_side,
    why_not_comparable,
)
from kiln.core.evaluation.speed import Repeat, Request, summarise
from kiln.core.recipe import Gate

LOAD = Load("mixed", 2, 10, 8, 5)


def record(speeds, machine_s=1.0):
    repeats = [Repeat(8 / speed, [Request([0.1, 0.2], 8)]) for speed in speeds]
    return SpeedRecord("cpu", "vllm", "2 cores", {"tp": 1}, [summarise(LOAD, repeats)], machine_s=[machine_s])


def verdict(slowdowns):
    (check,) = speed_checks(slowdowns, Gate())
    return check.verdict


@pytest.mark.slow
def test_the_figures_are_those_of_vllm_bench_serve():
    from vllm.benchmarks.lib.endpoint_request_func import RequestFuncOutput
    from vllm.benchmarks.serve import calculate_metrics

    generator = random.Random(0)
    arrivals = [sorted(generator.random() for _ in range(generator.randint(5, 8))) for _ in range(20)]
    ours = summarise(LOAD, [Repeat(4.0, [Request(times, 8) for times in arrivals])])
    outputs = [
        RequestFuncOutput(
            success=True,
            latency=t[-1],
            ttft=t[0],
            output_tokens=8,
            prompt_len=10,
            itl=[b - a for a, b in pairwise(t)],
        )
        for t in arrivals
    ]
    theirs, _ = calculate_metrics([], outputs, 4.0, None, [99], {})
    for name in ("ttft_ms", "tpot_ms", "itl_ms"):
        expected = (
            getattr(theirs, f"mean_{name}"),
            getattr(theirs, f"median_{name}"),
            getattr(theirs, f"percentiles_{name}")[0][1],
        )
        assert tuple(vars(getattr(ours, name)).values()) == pytest.approx(expected)
    assert (ours.requests_per_s, ours.output_tokens_per_s, ours.total_tokens_per_s) == pytest.approx(
        (theirs.request_throughput, theirs.output_throughput, theirs.total_token_throughput)
    )


@pytest.mark.parametrize(
    ("speeds", "machine_s", "expected"),
    [
        ([99, 100, 101], 1.0, "pass"),
        ([79, 80, 81], 1.0, "fail"),
        ([79, 80, 81], 1.25, "inconclusive"),  # the machine is as much slower
        ([99, 100, 101], 0.8, "inconclusive"),  # and here faster, which could hide a slower server
        ([60, 80, 110], 1.0, "inconclusive"),
    ],
)
def test_a_record_tells_a_regression_from_noise(speeds, machine_s, expected):
    assert verdict(slowdowns_from_records(record(speeds, machine_s), record([99, 100, 101]))) == expected


def test_taking_turns_cancels_a_drifting_machine():
    generator, verdicts = random.Random(0), {1.0: [], 1.25: []}
    for slowdown in [1.0, 1.25] * 100:
        machine = [generator.uniform(70, 130) for _ in range(6)]
        ours, theirs = ([speed / factor * generator.gauss(1, 0.03) for speed in machine] for factor in (slowdown, 1))
        verdicts[slowdown].append(verdict(slowdowns_side_by_side(record(ours).timed, record(theirs).timed)))
    assert verdicts[1.0] == ["pass"] * 100
    assert "pass" not in verdicts[1.25] and verdicts[1.25].count("fail") > 90


def test_only_like_hardware_and_settings_compare():
    ours = record([1, 1])
    assert why_not_comparable(ours, replace(ours, software="a newer vllm")) is None
    assert "timed on 8 x Gaudi 3" in why_not_comparable(ours, replace(ours, hardware="8 x Gaudi 3"))
    assert "another tp" in why_not_comparable(ours, replace(ours, settings={"tp": 2}))
