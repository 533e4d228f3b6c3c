"""The gate's questions, put to simulated models. They score texts; nothing is generated, and nothing is timed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kiln.core.evaluation.findings import FIXED, Findings
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.gate import judge
from kiln.core.evaluation.quality import compare
from kiln.core.evaluation.questions import Questions
from kiln.core.evaluation.suite import Answers, Suite, compare_answers, compare_with_champion, kl_ratio
from kiln.core.numerics.intervals import one_of
from kiln.core.recipe import Gate
from kiln.core.simulation.simulator import Simulated, Simulator
from kiln.core.simulation.states import Text

DECODED_SHARE, LEAST_DECODED = 4, 8  # a quarter of the texts are scored once more, through an FP8 cache
NOT_SERVED = (
    "It was simulated, which ranks below the backend cpu. No server loaded it, and generation, the chat endpoint, "
    "concurrent requests and speed were not judged."
)
NO_REPLIES = "Chats without a logged reply were scored on their prompts, since a simulation writes none."
NO_IMAGES = Gap("chats with images", "the backend simulated does not score images; judge it on another", "faithful")


def run_simulation(
    simulator: Simulator,
    candidate: Simulated,
    champion: Simulated | None,
    held_out: Mapping[str, Questions],
    limits: Gate,
    gaps: Sequence[Gap] = (),
) -> tuple[Findings, dict[str, Suite]]:
    """While more samples could settle a check, twice as many are scored."""
    looks, unanswered = max(len(asked.sizes) for asked in held_out.values()), list[list[int]]()

    def no_replies(prompts: list[list[int]], _: int) -> list[list[int]]:
        unanswered.extend(prompts)
        return [[] for _ in prompts]

    has_images = any(asked.samples.with_images for asked in held_out.values())
    for look in range(looks):
        findings = Findings(gaps=[*gaps, *[NO_IMAGES] * has_images])
        suites = {name: asked.suite(look, no_replies) for name, asked in held_out.items()}
        with one_of(looks):
            for name, suite in suites.items():
                _compare(findings, name, suite, simulator, candidate, champion)
        if not judge(findings, limits).wants_samples:
            break
    fixed = held_out[FIXED]
    findings.samples = fixed.sizes[min(look, len(fixed.sizes) - 1)]
    findings.has_spare_rows = fixed.samples.used >= fixed.config.budget
    findings.shared_prompt = min(suites[FIXED].starts, default=0)
    findings.notes += [NOT_SERVED, *[NO_REPLIES] * bool(unanswered)]
    if (judged := max(suite.context for suite in suites.values())) < fixed.served_limit:
        findings.notes.append(
            f"Contexts were judged up to {judged:,} of {fixed.served_limit:,} tokens. "
            "Longer ones take more held-out text."
        )
    return findings, suites


def _compare(
    findings: Findings, name: str, suite: Suite, simulator: Simulator, candidate: Simulated, champion: Simulated | None
) -> None:
    texts = [Text(tuple(tokens), start) for tokens, start in zip(suite.samples, suite.starts, strict=True)]
    long_texts = [Text(tuple(tokens), 1) for tokens in suite.long_samples if len(tokens) > 1]
    decoded = texts[: max(len(texts) // DECODED_SHARE, LEAST_DECODED)] + long_texts[:1]
    has_cache = candidate.has_fp8_cache or bool(champion and champion.has_fp8_cache)
    # First, so that these few are a round of their own.
    decoding = simulator.scores(candidate, decoded, decodes=True) if has_cache else None
    simulator.scores(candidate, texts + long_texts)  # in one pass over the weights
    longs = simulator.scores(candidate, long_texts) if long_texts else (None, None)
    before, after = (Answers(*pair, []) for pair in zip(simulator.scores(candidate, texts), longs, strict=True))
    decoding_kl = compare(*decoding).intervals["kl"] if decoding and candidate.has_fp8_cache else None
    findings.comparisons[name] = replace(compare_answers(before, after, suite.top), simulated_decoding_kl=decoding_kl)
    if champion:
        theirs = Answers(simulator.scores(champion, texts)[1], None, [])
        ratio = kl_ratio(*decoding, simulator.scores(champion, decoded, decodes=True)[1]) if decoding else None
        if found := compare_with_champion(before, after, theirs, ratio):
            findings.against_champion[name] = found
