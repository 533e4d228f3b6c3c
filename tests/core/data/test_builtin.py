"""The packaged texts."""

import json

import pytest

from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import BUILTIN, resolve_source
from kiln.core.recipe import DEMO


def passages(rows, length=80):
    """Every stretch of `length` characters."""
    texts = [row if isinstance(row, str) else " ".join(turn["content"] for turn in row.messages) for row in rows]
    return {text[start : start + length] for text in texts for start in range(len(text) - length + 1)}


def test_no_two_share_a_passage(read):
    each = [passages(read(name)) for name in BUILTIN]
    assert all(each) and len(set.union(*each)) == sum(map(len, each))


@pytest.mark.parametrize("name", BUILTIN)
def test_each_is_a_mix(name):
    records = [json.loads(line) for line in BUILTIN[name].read_bytes().splitlines()]
    kinds = [record["kind"] for record in records]
    assert set(kinds) == {"prose", "code", "maths", "language", "chat"}
    assert max(map(kinds.count, kinds)) <= len(kinds) / 3
    assert len({record["language"] for record in records if record["kind"] == "language"}) >= 3


def test_there_is_enough_for_the_demo(tokenizer):
    drawn = None
    for section, name in zip((DEMO.data, DEMO.benchmark, DEMO.benchmark), BUILTIN, strict=True):
        source = resolve_source(name)
        drawn = draw_samples(source, tokenizer, count=section.samples, max_tokens=section.max_tokens, exclude=drawn)
        assert (drawn.used, drawn.skipped) == (section.samples, 0)
        assert "<|assistant|>" in "".join(map(tokenizer.decode, drawn.tokens))
