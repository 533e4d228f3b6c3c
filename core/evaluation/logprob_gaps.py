"""Tell a server that offers no logprobs from one whose logprobs are broken. Only the first is judged by its tokens."""

from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.suite import Answers

NO_LOGPROBS = Gap(
    "logprobs",
    "the engine gives no logprobs, so perplexity and KL were not judged; drop any flag against them, or upgrade",
)
BROKEN_LOGPROBS = Gap(
    "logprobs",
    "the candidate's server fails requests for logprobs, with an internal error or with NaN; see its log",
    "faithful",
    "fail",
)
OTHERS_LOGPROBS = Gap("logprobs", "the server to compare with fails requests for logprobs; see its log", "faithful")


def needs_reference(
    original: Answers | None, champion: Answers | None, candidate: Answers, *, one_engine: bool
) -> bool:
    """Whether to judge by generation. With `one_engine`, all have the same flags, so a difference is a fault."""
    if candidate.has_broken_logprobs or (original and original.has_broken_logprobs):
        return False
    if original and one_engine:
        return not (original.scores or candidate.scores)
    is_champion_mute = champion and not (champion.scores or champion.has_broken_logprobs)
    return bool(is_champion_mute) or not (original and original.scores and candidate.scores)


def logprob_gaps(original: Answers, candidate: Answers) -> list[Gap]:
    """A gap if only one side gave logprobs. The candidate's lack fails: that is how a model that computes NaN shows."""
    before, after = original.logprobs, candidate.logprobs
    if candidate.has_broken_logprobs:
        return [BROKEN_LOGPROBS]
    if lost := [part for part in before if before[part] and not after[part]]:
        reason = f"the candidate's server fails requests for logprobs of {' and '.join(lost)}, which the other answers"
        return [Gap("logprobs", f"{reason}; see its log", "faithful", "fail")]
    return [OTHERS_LOGPROBS] if before != after or original.has_broken_logprobs else []
