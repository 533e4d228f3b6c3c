"""The statistics of generated tokens, on seeded models whose noise is known."""

import math

import numpy as np
import pytest
from scipy.special import log_softmax

from kiln.core.errors import KilnError
from kiln.core.evaluation.continuations import Continuation, continue_greedily
from kiln.core.evaluation.findings import Findings
from kiln.core.evaluation.gate import judge
from kiln.core.evaluation.generation import Generation, Grade, Reply, added_shortfall, grade_replies, summarise_grades
from kiln.core.evaluation.suite import Comparison
from kiln.core.evaluation.teacher_forcing import decode_along, decoding_kl_ratio
from kiln.core.evaluation.under_load import compare_under_load
from kiln.core.numerics.divergence import estimate_kl
from kiln.core.recipe import Gate

TOKENS, TOP = 24, 24
PROMPTS = [[number, 1] for number in range(32)]


class Model:
    """Its logits follow from the whole context, so one other token changes all that comes after it."""

    takes_tokens = True

    def __init__(self, noise=0.0, seed=0, decode_noise=0.0, corrupts=()):
        self.noise, self.seed, self.decode_noise, self.corrupts, self.requests = noise, seed, decode_noise, corrupts, 0

    def logprobs(self, tokens, decoding=False):
        noise = self.noise + decoding * (self.decode_noise + 9 * (tokens[0] in self.corrupts))
        true, blur = (np.random.default_rng([seed, *tokens, 1]).normal(size=TOKENS) for seed in (0, 1 + self.seed))
        return log_softmax(3 * true + noise * blur)

    def optional(self, **options):
        return options

    def complete(self, prompt, max_tokens, prompt_logprobs=None, **_):
        self.requests += 1
        if prompt_logprobs:
            tables = (enumerate(self.logprobs(prompt[:at])) for at in range(1, len(prompt)))
            unseen = {str(token): {"logprob": -99.0} for token in prompt}
            return {"prompt_logprobs": [None, *(unseen | {str(t): {"logprob": p} for t, p in one} for one in tables)]}
        tokens, steps = list(prompt), []
        for step in range(max_tokens):
            table = self.logprobs(tokens, step > 0)
            steps.append({f"token_id:{token}": logprob for token, logprob in enumerate(table)})
            tokens.append(int(table.argmax()))
        return {"token_ids": tokens[len(prompt) :], "logprobs": {"top_logprobs": steps}}


def continued(model, length=24):
    return continue_greedily(model, PROMPTS, length, TOP)


def load_checks(alone, together):
    found = compare_under_load(continued(alone), continued(together), TOP)
    findings = Findings({"fixed": Comparison(None, [], None)}, under_load={"fixed": found})
    return found, [check.verdict for check in judge(findings, Gate()).checks]


@pytest.mark.parametrize("seed", range(5))
def test_other_rounding_under_load_passes_though_most_continuations_part(seed):
    alone, together = Model(0.15, seed), Model(0.15, seed + 100)
    assert sum(a.tokens != b.tokens for a, b in zip(continued(alone), continued(together), strict=True)) > 16
    assert load_checks(alone, together)[1] == ["pass", "pass"]


def test_a_few_corrupt_requests_do_not_vanish_among_the_sound_ones():
    found, verdicts = load_checks(Model(), Model(corrupts=range(0, 32, 4)))
    assert found.agreement.value > 0.98 and verdicts == ["pass", "fail"]


@pytest.mark.parametrize("seed", range(3))
def test_a_server_is_scored_at_the_originals_tokens_and_only_where_it_decoded(seed):
    paths, model = continued(Model()), Model(0.1, seed, decode_noise=0.2)
    followed = decode_along(model, PROMPTS, paths, continued(model), TOP)
    for prompt, path, decoded in zip(PROMPTS, paths, followed, strict=True):
        for step, table in decoded.items():
            assert [*table.values()] == [*model.logprobs([*prompt, *map(int, path.tokens[:step])], decoding=True)]
    assert sum(map(len, followed)) > 0.8 * 24 * len(PROMPTS)


def test_the_ratio_of_decoding_kls_follows_the_noise_of_decoding_alone():
    paths = continued(Model())
    champion, equal, worse, wrecked = Model(0.2, 1), Model(0.2, 2), Model(0.2, 2, decode_noise=0.2), Model(99)
    theirs, *ours = (decode_along(m, PROMPTS, paths, continued(m), TOP) for m in (champion, equal, worse, wrecked))
    same, doubled, _ = (decoding_kl_ratio(paths, one, theirs, TOP) for one in ours)
    assert same.low < 1 < same.high < 1.5 and 3 < doubled.value < 5  # KL goes with the square of the noise
    assert wrecked.requests <= len(PROMPTS) * (1 + 24 // 4)
    assert estimate_kl(continued(equal)[0].likeliest[0], continued(worse)[0].likeliest[0], TOP) < 1e-6


def graded(model):
    pairs = zip(PROMPTS, continued(model), strict=True)
    return grade_replies(Model(), [Reply(prompt, [*map(int, one.tokens)]) for prompt, one in pairs])


def test_the_shortfall_is_zero_for_the_reference_itself_and_grows_with_noise():
    grades = [graded(Model(noise)) for noise in (0, 0.2, 1)]
    exact, near, far = map(summarise_grades, grades)
    assert (exact.shortfall.high, exact.top1_agreement.value) == (0, 1) and exact.top1_agreement.low < 1
    assert 0 < near.shortfall.high < far.shortfall.low and near.top1_agreement.low > far.top1_agreement.high
    assert added_shortfall(grades[2], grades[1]).value == pytest.approx(far.shortfall.value - near.shortfall.value)
    verdicts = [
        judge(Findings(generation={"fixed": Generation(one, one, None)}), Gate()).verdict for one in (near, far)
    ]
    assert verdicts == ["pass", "fail"]


def test_grades_by_hand():
    found = summarise_grades([Grade([-1, -3], [-1, -1]), Grade([-0.5, -0.5], [-0.5, -0.5])])
    assert (found.tokens, found.top1_agreement.value, found.shortfall.value) == (4, 0.75, 0.5)


def test_a_reference_that_computes_nan_agrees_with_nothing():
    with pytest.raises(KilnError, match="computes NaN"):
        grade_replies(Model(noise=np.nan), [Reply([1, 2], [3, 4])])


def test_one_step_that_rounding_has_moved_far_leaves_a_sound_server_its_pass():
    alone = continued(Model())[:14]
    first, second = ({"0": math.log(p), "1": math.log(1 - p)} for p in (0.75, 0.3))
    pair = Continuation("", ["0"], [first]), Continuation("", ["1"], [second])
    found = compare_under_load([pair[0], *alone[1:]], [pair[1], *alone[1:]], TOP)
    assert 0 < found.kl.value < found.kl.high < 0.12
