import json
from collections import Counter

import pytest

from kiln.core.data.samples import Samples
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.errors import InputError
from support.tiny_models import tiny_tokenizer

NUMBERED = [f"{number:03} is this row's number" for number in range(400)]
REFUSED = {"messages": [{"role": "user", "content": "Why?"}]}


@pytest.fixture(scope="module")
def draw(save):
    tokenizer = tiny_tokenizer("{{ raise_exception('No chats') }}")

    def draw(rows, count=10, max_tokens=64, **options):
        source = resolve_source(save("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows)))
        return draw_samples(source, tokenizer, count=count, max_tokens=max_tokens, **options)

    return draw


def test_the_counts(draw, tokenizer, caplog):
    samples = draw(["ab", "1234567", "12345678", {"text": ""}, {"text": None}, "<s>", REFUSED], count=5, max_tokens=8)
    assert (samples.asked, samples.used, samples.cut, samples.skipped) == (5, 3, 1, 4)
    assert sorted(map(tokenizer.decode, samples.tokens)) == ["<s>1234567", "<s>1234567", "<s>ab"]  # and no padding
    assert samples.example == tokenizer.decode(samples.tokens[0])
    assert "gives 3 of the 5 samples asked for" in caplog.text
    assert "Skipped 2 of the rows drawn" in caplog.text


def test_the_seed_decides(draw):
    assert draw(NUMBERED) == draw(NUMBERED)
    assert draw(NUMBERED).fingerprint() != draw(NUMBERED, seed=1).fingerprint()


def test_asking_for_more_only_adds_to_the_end(draw):
    assert draw(NUMBERED, count=200).tokens[:10] == draw(NUMBERED, count=10).tokens


def test_empty_rows_do_not_change_the_draw(draw):
    assert draw([row for text in NUMBERED for row in (text, {"text": ""})]).tokens == draw(NUMBERED).tokens


def test_rows_come_from_all_over_the_file_once_each(draw, tokenizer):
    numbers = [int(tokenizer.decode(tokens[1:4])) for tokens in draw(NUMBERED, count=100).tokens]
    assert len(set(numbers)) == 100
    assert min(Counter(number // 100 for number in numbers)[quarter] for quarter in range(4)) >= 15


def test_unusable_rows_are_replaced_even_if_that_takes_another_pass(draw):
    samples = draw([REFUSED] * 300 + NUMBERED[:20], count=20)
    assert len(set(map(tuple, samples.tokens))) == 20


def test_a_very_long_row_gives_the_tokens_of_its_start(draw, tokenizer):
    samples = draw(["abc " * 50_000], max_tokens=6)
    assert (samples.example, samples.cut) == ("<s>abc a", 1)


@pytest.mark.parametrize("max_tokens", [5, 8, 64])
def test_held_out_samples_avoid_those_already_drawn_wherever_they_are_cut(max_tokens, draw):
    first = draw(NUMBERED[:30], count=20, max_tokens=8)
    second = draw(NUMBERED[:30], count=20, max_tokens=max_tokens, exclude=first)
    assert (second.used, second.skipped) == (10, 20)
    assert len({tuple(tokens[:4]) for tokens in first.tokens + second.tokens}) == 30


def test_rows_named_by_their_digests_are_left_out_and_the_others_keep_their_order(draw):
    whole = draw(NUMBERED, count=20)
    rest = draw(NUMBERED, count=15, exclude_rows=[digest[:8] for digest in whole.row_digests[:5]])
    assert rest.tokens == whole.tokens[5:]


def test_copies_of_a_row_that_is_left_out_do_not_hide_the_others(draw):
    common = [draw(["common"]).row_digests[0][:8]]
    assert draw(["common"] * 20_000 + NUMBERED[:3], count=3, exclude_rows=common).used == 3
    with pytest.raises(InputError, match="no rows left"):
        draw(["common"], exclude_rows=common)


def test_only_the_start_of_a_chat_of_many_long_messages_is_tokenized(save, tokenizer, monkeypatch):
    lengths, encode = [], type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda self, text, **how: lengths.append(len(text)) or encode(self, text, **how)
    )
    chat = {"messages": [{"role": "user", "content": "abc " * 14_000}] * 90}
    samples = draw_samples(resolve_source(save("chat.jsonl", json.dumps(chat))), tokenizer, count=1, max_tokens=12)
    assert "<s><|user|>abc abc abc".startswith(samples.example)
    assert (len(samples.tokens[0]), samples.cut) == (12, 1)
    assert sum(lengths) < 100_000


def test_another_row_with_the_same_tokens_is_held_out_too(draw):
    first = draw(["same start, one end"])
    with pytest.raises(InputError, match="no rows left"):
        draw(["same start, another end"], max_tokens=8, exclude=first)


def test_samples_that_are_all_the_same_are_refused_with_a_limit_that_parts_them(draw):
    rows = ["same start, one end", "same start, another end"]
    with pytest.raises(InputError, match=r"share the first 13 tokens.*max_tokens to 269 or more"):
        draw(rows, max_tokens=8)
    assert draw(rows, max_tokens=269).used == 2
    with pytest.raises(InputError, match="copies of one row"):
        draw(["the same"] * 5)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "has no rows with any text"),
        ([{"text": " "}], {}, "has no rows with any text"),
        ([REFUSED], {}, "line 1: the model's chat template refuses it"),
        (NUMBERED, {"count": 0}, "at least 1 sample"),
        (NUMBERED, {"count": 100_000, "max_tokens": 100_000}, "pass the limit"),
    ],
)
def test_nothing_to_draw(rows, options, message, draw):
    with pytest.raises(InputError, match=message):
        draw(rows, **options)


def test_progress_counts_megabytes_then_samples(draw):
    reports = []
    draw(
        [{"text": text, "other": "x" * 100_000} for text in NUMBERED[:25]],
        count=2,
        progress=lambda *report: reports.append(report),
    )
    assert reports[-3:] == [(2, 2, "MB read"), (1, 2, "samples"), (2, 2, "samples")]


def test_samples_are_saved_and_loaded(draw, tmp_path):
    samples = draw(NUMBERED)
    samples.save(tmp_path / "samples.json")
    assert Samples.load(tmp_path / "samples.json") == samples


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}", "", "damaged"),
        ('"used": 10', '"used": 9', "damaged"),
        ("[[0,", '[["a",', "damaged"),
        ('"format_version": 1', '"format_version": 2', "Upgrade Kiln"),
    ],
)
def test_a_changed_file_of_samples_is_refused(old, new, message, draw, tmp_path):
    path = tmp_path / "samples.json"
    draw(NUMBERED).save(path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        Samples.load(path)
