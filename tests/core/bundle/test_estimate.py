import pytest

from kiln.core.bundle.estimate import describe_layouts
from kiln.core.bundle.kinds import kind_for
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.recipe import Recipe, Serving
from support.bundles import make_bundle
from support.edits import all_tensors
from support.tiny_models import LLAMA_405B


def estimate(architecture, target="gaudi2", **serving):
    recipe = Recipe(model="any", serving=Serving(**serving))
    kind = kind_for(architecture, recipe.quantization)
    return kind.estimate(recipe, architecture, kind.scheme(recipe.quantization, target, architecture), False)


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
    shallower = Architecture(LLAMA_405B | {"num_hidden_layers": 108})
    assert (estimate(shallower, "gaudi3").cards, estimate(shallower).cards) == (4, 8)
    assert on_four.memory_bytes < on_four.source_bytes / 10
