"""The order of trials, for a model whose KL is the sum of known parts."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kiln.core.bundle.estimate import Demand
from kiln.core.bundle.kinds import kind_for
from kiln.core.errors import InputError
from kiln.core.evaluation.checks import Check
from kiln.core.models.architecture import Architecture
from kiln.core.recipe import Quantization, Serving
from kiln.core.search.ladder import Ladder
from kiln.core.search.margins import excess
from kiln.core.search.mixing import Option, mix
from kiln.core.search.space import Space
from support.tiny_models import LLAMA_405B

ARCHITECTURE = Architecture(LLAMA_405B | {"num_hidden_layers": 40})  # 132 GB in FP8
FRAGILE = "model.layers.3.mlp.down_proj"


def space_for(tp=1, requests=8, **keys):
    config = Quantization(preset="auto", **keys)
    kind = kind_for(ARCHITECTURE, config)
    static = kind.scheme(config, "gaudi2", ARCHITECTURE)
    return Space(ARCHITECTURE, kind, config, static, Serving(tp=tp), Demand(4096, requests, 4096))


def damages(scheme):
    def each(name):
        factor = 10 if not scheme.format_of(name).rounds_inputs else 0.6 if scheme.method.dynamic else 1
        return factor * (0.01 if name == FRAGILE else 0.01 / 159)

    return {name: each(name) for name in scheme.modules}


def climb(limit, cache_kl=0.0, **keys):
    def judge(scheme):
        kl = sum(damages(scheme).values())
        decoding = kl + cache_kl * (scheme.kv_cache == "fp8")
        return [
            Check("KL", kl, "at most", limit),
            Check("KL while", decoding, "at most", 2 * limit, subject="decoding"),
        ]

    best = (ladder := Ladder(space_for(**keys), damages, judge)).climb()
    return best, [(one.scheme.method.dynamic, one.scheme.kv_cache) for one in ladder.results]


def test_static_fp8_wins_where_it_holds():
    best, tried = climb(0.03)
    assert best.passed and tried == [(False, "fp8")]


def test_a_cache_that_is_to_blame_alone_goes_to_bf16():
    best, tried = climb(0.03, cache_kl=0.1)
    assert best.passed and tried == [(False, "fp8"), (False, "bf16")]


def test_prompts_that_fail_skip_the_cache_for_dynamic_scales():
    best, tried = climb(0.015)
    assert best.passed and tried == [(False, "fp8"), (True, "bf16")]


def test_then_the_most_sensitive_mlp_alone_stays_in_bf16():
    best, tried = climb(0.008)
    assert best.passed and len(tried) == 3
    assert space_for().static.modules - best.scheme.modules == {FRAGILE, FRAGILE.replace("down", "gate_up")}


def test_a_cache_and_a_method_that_the_recipe_names_stay():
    best, tried = climb(0.015, kv_cache="fp8", scale_method="maxabs_pow2")
    assert best.passed and set(tried) == {(False, "fp8")} and best.scheme.scale_method == "maxabs_pow2"


def test_if_nothing_passes_the_nearest_miss_comes_back():
    best, tried = climb(1e-9)
    assert not best.passed and best.scheme.method.dynamic and len(tried) == 2


def test_four_bits_are_taken_only_to_fit_and_spare_what_is_sensitive():
    (tight, _), (roomy, _) = climb(0.2, cards=1), climb(0.2, cards=2, tp=2)
    assert roomy.passed and roomy.scheme.is_fp8
    assert tight.passed and space_for(cards=1).fits(tight.scheme) and FRAGILE not in tight.scheme.exceptions
    assert 0.6 < space_for().shares(tight.scheme)["int4"] < 0.75  # 36 GB must go, of 127 that can nearly be halved


def test_no_trial_outgrows_the_cards():
    space, (best, _) = space_for(cards=2, tp=2, requests=70), climb(1e-4, cards=2, tp=2, requests=70)
    assert not best.passed and space.fits(best.scheme) and space.shares(best.scheme)["bf16"] > 0


def test_what_cannot_fit_even_in_four_bits_is_refused():
    with pytest.raises(InputError, match=r"Even in 4 bits.*Raise --cards"):
        space_for(cards=1, requests=500).check_any_fits()


@given(st.lists(st.tuples(st.integers(1, 9), st.floats(0.001, 1)), min_size=1, max_size=12), st.floats(0, 1))
def test_a_mix_keeps_its_budget_and_leaves_no_step_that_fits(units, share):
    options = {
        (str(at),): [Option("int4", size, 9 * kl), Option("fp8", 2 * size, kl), Option(None, 4 * size, 0)]
        for at, (size, kl) in enumerate(units)
    }
    budget = (1 + 3 * share) * sum(size for size, _ in units)
    chosen = mix(options, budget, -1)
    left = budget - sum(one.size for one in chosen.values())
    assert left >= 0 and all(one.size > left for one in chosen.values() if one.form)


def test_the_excess_is_in_units_of_kl():
    agreement = Check("top-1", 0.85, "at least", 0.9, (0.8, 0.9), ideal=1)
    ratio = Check("perplexity", 1.03, "at most", 1.03, (1.0, 1.06), ideal=1)
    assert (excess([agreement, ratio]), excess([ratio])) == pytest.approx((4, 2))
    assert excess([Check("KL", math.nan, "at most", 1)]) == math.inf
