import json

import pytest

from kiln.core.data import survey
from kiln.core.data.rendering import Renderer
from kiln.core.data.sources import resolve_source
from kiln.core.data.survey import count_distinct_rows, longest_row_tokens
from support.tiny_models import tiny_tokenizer

SHORT = [f"row {number}" for number in range(500)]


@pytest.fixture(scope="module")
def source(save):
    return lambda rows, end="": resolve_source(save("rows.jsonl", "\n".join(map(json.dumps, rows)) + end))


def test_repeated_and_empty_rows_are_not_counted(source):
    assert count_distinct_rows(source(["a", "b", {"text": "a"}, {"text": ""}, "c"]), None, 10) == 3


def test_counting_stops_at_the_limit(source):
    assert count_distinct_rows(source(SHORT, end="\n{broken"), None, 7) == 7


@pytest.mark.parametrize(("most", "expected"), [(1000, 301), (100, 100), (8, 8)])
def test_the_longest_row_is_found_anywhere(most, expected, source, tokenizer):
    assert longest_row_tokens(source([*SHORT, "x" * 300, *SHORT]), tokenizer, None, most) == expected


def test_tools_count_and_few_rows_are_tokenized(source, monkeypatch):
    tokenized, tokens = [], Renderer.prompt_and_reply
    monkeypatch.setattr(Renderer, "prompt_and_reply", lambda self, row: tokenized.append(row) or tokens(self, row))
    request = {"messages": [{"role": "user", "content": "?"}], "tools": [{"name": "n" * 200}]}
    assert (
        longest_row_tokens(source([*SHORT, request]), tiny_tokenizer("{{ tools[0].function.name }}"), None, 1000) == 200
    )
    assert len(tokenized) <= 2 * survey.FINALISTS
