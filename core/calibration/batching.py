"""Order samples, and pack them into batches in which a shared start, such as a system prompt, is computed once."""

import heapq
from collections.abc import Iterable, Iterator, Sequence

from kiln.core.data.images import Pictured
from kiln.core.data.replies import common_length

Sample = Sequence[int]

LEAST_SHARED = 32  # tokens. A shorter start is not worth gathering its keys
# A batch may outgrow its limit by this many times its shared start, up to the second, or few would share it.
SHARING_GROWTH, MOST_SHARING_TOKENS = 4, 2048
MOST_ORDERED = 2048  # samples. Scales settle long before


def differing_first(samples: Sequence[Sample]) -> list[int]:
    """An order in which each sample brings the most tokens that none before it has.

    Samples with images keep their places, since their tokens say nothing of what they show.
    """
    order = list(range(len(samples)))
    places = [at for at in order[:MOST_ORDERED] if not isinstance(samples[at], Pictured)]
    unseen = {at: set(samples[at]) for at in places}
    heapq.heapify(gains := [(-len(tokens), at) for at, tokens in unseen.items()])
    seen: set[int] = set()
    for place in places:
        while True:  # a gain only falls, so one that is still right is the largest
            gain, at = heapq.heappop(gains)
            unseen[at] = unseen[at] - seen
            if len(unseen[at]) == -gain:
                break
            heapq.heappush(gains, (-len(unseen[at]), at))
        order[place] = at
        seen |= unseen.pop(at)
    return order


def opening(sample: Sample) -> tuple[int, ...]:
    """What the samples that share a start have in common."""
    return tuple(sample[:LEAST_SHARED])


def shared_start(lead: Sample, sample: Sample) -> int:
    """How many of a sample's first tokens can be taken from `lead`."""
    if isinstance(lead, Pictured) or isinstance(sample, Pictured):
        return 0
    shared = min(common_length(lead, sample), len(sample) - 1)
    return shared if shared >= LEAST_SHARED else 0


def shared_starts(batch: Sequence[Sample]) -> tuple[int, ...]:
    """For each sample of a batch, the tokens that it takes from the last whole sample before it."""
    lead: Sample = ()
    starts = []
    for sample in batch:
        starts.append(shared_start(lead, sample))
        lead = lead if starts[-1] else sample
    return tuple(starts)


def by_opening(samples: Iterable[Sample]) -> list[Sample]:
    """Bring together the samples that begin alike."""
    groups: dict[tuple[int, ...], list[Sample]] = {}
    for sample in samples:
        groups.setdefault(opening(sample), []).append(sample)
    return [sample for group in groups.values() for sample in group]


def largest_batch(longest: int) -> int:
    """The most tokens that `pack` lets samples of that length have, if they share a start."""
    return longest + min(SHARING_GROWTH * longest, MOST_SHARING_TOKENS)


def pack(samples: Iterable[Sample], most_tokens: int, most_samples: int | None = None) -> Iterator[list[Sample]]:
    """Cut samples into batches, in order. With a limit of 0, each is alone."""
    batch: list[Sample] = []
    lead: Sample = ()
    tokens = 0
    for sample in samples:
        shared = shared_start(lead, sample) if most_tokens else 0
        room = max(most_tokens, shared and len(lead) + min(SHARING_GROWTH * shared, MOST_SHARING_TOKENS))
        if batch and (tokens + len(sample) - shared > room or len(batch) == most_samples):
            yield batch
            batch, tokens, shared = [], 0, 0
        batch.append(sample)
        lead, tokens = lead if shared else sample, tokens + len(sample) - shared
    if batch:
        yield batch
