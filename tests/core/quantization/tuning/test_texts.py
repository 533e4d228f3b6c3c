import pytest

from kiln.core.calibration.batching import shared_starts
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.errors import InputError
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.tuning.texts import choose_texts, count_tokens, in_batches, sharing_batches


@pytest.fixture
def checkpoint(tiny_source):
    return Checkpoint(tiny_source())


def builtin(name, checkpoint, count, max_tokens):
    return draw_samples(resolve_source(name), checkpoint.load_tokenizer(), count=count, max_tokens=max_tokens).tokens


def test_narrow_data_gets_half_of_the_budget_and_nothing_held_out_is_fitted(checkpoint, words):
    samples = words(count=100)
    texts = choose_texts(checkpoint, samples * 2, 8000)
    every = [*texts.fit, *texts.held_out["own"], *texts.held_out["packaged"]]
    own = [text for text in every if any(list(text) == sample[: len(text)] for sample in samples)]
    assert 7800 < count_tokens(every) <= 8000
    assert count_tokens(own) == pytest.approx(4000, rel=0.03)
    assert len(set(map(tuple, every))) == len(every) == len(own) + 48


def test_the_packaged_texts_given_as_data_are_not_on_both_sides(checkpoint):
    texts = choose_texts(checkpoint, builtin("builtin:calibration", checkpoint, 32, 512), 8000)
    assert list(texts.held_out) == ["packaged"]
    assert len(texts.fit) + len(texts.held_out["packaged"]) == 48


def test_the_gates_texts_are_never_used(checkpoint, words):
    texts = choose_texts(checkpoint, words(), 100_000)
    openings = {tuple(text[:200]) for text in (*texts.fit, *texts.held_out["packaged"])}
    assert not openings & set(map(tuple, builtin("builtin:evaluation", checkpoint, 16, 200)))


def test_long_samples_are_cut_so_that_several_are_seen(checkpoint, words):
    texts = choose_texts(checkpoint, words(count=20, length=4000), 8000)
    assert len(texts.fit) + sum(map(len, texts.held_out.values())) == 48 + 16
    assert [text for batch in in_batches(texts.fit, checkpoint.architecture) for text in batch] == texts.fit


@pytest.mark.parametrize("samples", [[], [[]]])
def test_no_samples_are_refused(checkpoint, samples):
    with pytest.raises(InputError, match="Give calibration data"):
        choose_texts(checkpoint, samples, 8000)


def test_a_long_system_prompt_takes_no_part_of_the_budget(checkpoint, words):
    system, samples = words(count=1, length=800, seed=7)[0], words(count=100)
    texts = choose_texts(checkpoint, [system + sample for sample in samples], 8000)
    own = [text for text in texts.fit + texts.held_out["own"] if text[:800] == system]
    assert count_tokens(own) - 800 * len(own) > 3000
    batches = sharing_batches(texts.fit, checkpoint.architecture)
    assert sum(count_tokens(batch) - sum(shared_starts(batch)) for batch in batches) < 10_000
