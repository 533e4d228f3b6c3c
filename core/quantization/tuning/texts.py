"""The text that tuning sees: the user's and the packaged texts, with some of each held out."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest

from kiln.core.calibration.batching import by_opening, opening, pack, shared_start
from kiln.core.data.chats import RowError
from kiln.core.data.images import Pictured, cut_sample
from kiln.core.data.rendering import Renderer
from kiln.core.data.sources import resolve_source
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import Checkpoint

Text = Sequence[int]

BATCH_TOKENS = 2048  # also the longest text: a gradient through attention holds all of a text's scores
FIRST_BATCH_TOKENS = 768  # attention's Hessian is taken from the first batch, and needs no more
PROMPT_END = 4  # tokens: the generation prompt, in which no image lies
FEWEST_TEXTS = 16  # so that a few long samples do not take the whole budget
OWN_HELD_OUT = slice(1, None, 10)
PACKAGED_HELD_OUT = slice(3, None, 6)  # the file is sorted by kind, so this takes from every kind


@dataclass(frozen=True)
class Texts:
    fit: list[Text]
    held_out: dict[str, list[Text]]  # "own" and "packaged"; one that would be empty is left out


def choose_texts(checkpoint: Checkpoint, samples: Sequence[Text], tokens: int) -> Texts:
    """Choose about `tokens` in all. The packaged texts get half, and whatever the user's samples leave."""
    longest = min(BATCH_TOKENS, checkpoint.architecture.max_positions)
    packaged = list(_packaged_texts(checkpoint, longest))
    # A repeat would stand on both sides of the validation, and the samples may be the packaged texts themselves.
    distinct = {(tuple(one[:longest]), getattr(one, "images", ())): cut_sample(one, longest) for one in usable(samples)}
    own: list[Text] = [
        text for (key, _), text in distinct.items() if not any(one[: len(key)] == key for one in packaged)
    ]
    added = _cut_evenly(packaged, max(tokens // 2, tokens - count_tokens(own)))
    own = _take_what_differs(own, tokens - count_tokens(added), checkpoint.architecture.family.packs)

    held_out = {"own": own[OWN_HELD_OUT], "packaged": added[PACKAGED_HELD_OUT]}
    del own[OWN_HELD_OUT], added[PACKAGED_HELD_OUT]
    # In this order, any first few texts are a fair sample.
    strided = [text for start in range(8) for text in added[start::8]]
    fit = [text for pair in zip_longest(strided, own) for text in pair if text]
    return Texts(fit, {name: texts for name, texts in held_out.items() if texts})


def usable(samples: Sequence[Text]) -> list[Text]:
    if not any(samples):
        raise InputError("There are no samples to run through the model. Give calibration data, or use preset intel.")
    return [_within_a_batch(sample) for sample in samples if sample]


def _within_a_batch(sample: Text) -> Text:
    """A prompt with images cannot be cut. Of one that is too long, the end and the reply are left."""
    return (
        sample[sample.prompt - PROMPT_END :]
        if isinstance(sample, Pictured) and sample.prompt > BATCH_TOKENS
        else sample
    )


def take_tokens(texts: Sequence[Text], tokens: int) -> list[Text]:
    """The first texts, cut so that they hold at most `tokens`, or one token each."""
    taken: list[Text] = []
    total = 0
    for text in texts:
        if total >= tokens and len(taken) >= FEWEST_TEXTS:
            break
        taken.append(cut_sample(text, BATCH_TOKENS))
        total += len(taken[-1])
    return _cut_evenly(taken, tokens)


def _take_what_differs(texts: Sequence[Text], tokens: int, packs: bool) -> list[Text]:
    """As `take_tokens`, but no text is cut within a start that it shares. In a packed batch that start is free."""
    leads: dict[tuple[int, ...], int] = {}
    starts: list[int] = []
    total = 0
    for place, text in enumerate(texts):
        if total >= tokens and place >= FEWEST_TEXTS:
            break
        lead = leads.setdefault(opening(text), place)
        starts.append(0 if lead == place else shared_start(texts[lead], text))
        starts[lead] = starts[lead] or starts[place]
        total += len(text) - starts[place] * packs
    taken = list(zip(texts, starts, strict=False))
    ends = _cut_evenly([text[start:] for text, start in taken], tokens)
    return [cut_sample(text, start + len(end)) for (text, start), end in zip(taken, ends, strict=True)]


def count_tokens(texts: Sequence[Text]) -> int:
    return sum(map(len, texts))


def in_batches(texts: Sequence[Text], architecture: Architecture) -> list[list[Text]]:
    if not architecture.family.packs:
        return [[text] for text in texts]
    batches: list[list[Text]] = []
    for text in texts:
        held = count_tokens(batches[-1]) if batches else BATCH_TOKENS
        if held + len(text) > BATCH_TOKENS or (len(batches) == 1 and held >= FIRST_BATCH_TOKENS):
            batches.append([])
        batches[-1].append(text)
    return batches


def sharing_batches(texts: Sequence[Text], architecture: Architecture) -> list[list[Text]]:
    """A small and mixed first batch, and then those in which texts that begin alike lie together."""
    first = in_batches(texts, architecture)[0]
    return [first, *pack(by_opening(texts[len(first) :]), BATCH_TOKENS * architecture.family.packs)]


def _cut_evenly(texts: Sequence[Text], tokens: int) -> list[Text]:
    """Cut the longest texts to one length, so that none is dropped."""
    for shorter, length in enumerate(sorted(map(len, texts))):
        if length > (fair := tokens // (len(texts) - shorter)):
            return [cut_sample(text, max(fair, 1)) for text in texts]
        tokens -= length
    return list(texts)


def _packaged_texts(checkpoint: Checkpoint, longest: int) -> Iterator[Text]:
    renderer = Renderer(checkpoint.load_tokenizer())
    for _, rows in resolve_source("builtin:calibration").rows():
        for row in rows:
            with suppress(RowError):  # a chat template may refuse some of the chats
                yield tuple(renderer.tokens(row)[:longest])
