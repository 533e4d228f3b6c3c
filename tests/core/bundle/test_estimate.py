import pytest

from kiln.core.bundle.estimate import Demand, describe_layouts
from kiln.core.bundle.kinds import kind_for
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.recipe import Recipe, Serving
from support.bundles import make_bundle
from support.edits import all_tensors
from support.tiny_models import LLAMA_405B

USUAL = Demand(limit=4096, concurrency=8, typical=4096)
LLAMA_70B = LLAMA_405B | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
LLAMA_70B |= {"num_hidden_layers": 80, "max_position_embeddings": 131_072}


def estimate(architecture, target="gaudi2", demand=USUAL, **serving):
    recipe = Recipe(model="any", serving=Serving(**serving))
    kind = kind_for(architecture, recipe.quantization)
    return kind.estimate(recipe, architecture, kind.scheme(recipe.quantization, target, architecture), demand, False)


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "qwen2_moe"])
def test_sizes_are_those_of_the_real_files(tiny_source, tmp_path, family):
    source, bundle = all_tensors(tiny_source(family)), all_tensors(make_bundle(tiny_source(family), tmp_path / "out"))
    expected = estimate(Checkpoint(tiny_source(family)).architecture)
    assert expected.parameters == pytest.approx(sum(tensor.numel() for tensor in source.values()), rel=0.01)
    assert expected.source_bytes == pytest.approx(sum(tensor.nbytes for tensor in source.values()), rel=0.01)
    assert expected.bundle_bytes == pytest.approx(sum(tensor.nbytes for tensor in bundle.values()), rel=0.02)


def test_a_405b_model_needs_eight_cards():
    architecture = Architecture(LLAMA_405B)
    on_four, on_eight = estimate(architecture, tp=4), estimate(architecture, tp=8)
    assert round(on_four.parameters / 1e9) == 406
    assert (on_four.fits, on_eight.fits, on_eight.original_fits) == (False, True, False)
    assert describe_layouts(on_four).startswith("--tp 8")
    assert estimate(architecture, tp=4, pp=2).fits
    assert (estimate(architecture, "gaudi3").cards, on_four.cards) == (4, 8)
    assert on_four.memory_bytes < on_four.source_bytes / 10


def test_70b_in_fp8_fits_one_gaudi_2_and_saves_a_card():
    found = estimate(Architecture(LLAMA_70B))
    assert (found.fits, found.cards, found.original_cards) == (True, 1, 2)
    assert found.saving.endswith("it saves 1.")
    # 92 GiB less 72.7 GB of weights, of which 81% is cache, in requests of 4,096 tokens of 160 KiB.
    assert [(one.tp, one.requests, one.original_requests) for one in found.capacity[:2]] == [(1, 31, 0), (2, 150, 34)]


def test_the_served_limit_the_concurrency_and_the_traffic_each_decide_what_fits():
    def fits(*demand):
        return estimate(Architecture(LLAMA_70B), "gaudi3", Demand(*demand)).fits

    assert fits(131_072, 2, 131_072) and fits(131_072, 64, 2000)
    assert not fits(131_072, 3, 131_072) and not fits(131_072, 128, 2000)
