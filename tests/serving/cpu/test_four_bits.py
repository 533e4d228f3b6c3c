"""4-bit bundles on the native kernel, against the same weights widened in torch."""

from types import SimpleNamespace

import pytest
import torch

from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.families import FAMILIES
from support.bundles import FOUR_BITS, mixed
from support.simulation import last_hidden
from support.tiny_models import family_cases

pytestmark = pytest.mark.slow


def widened(bundle):
    model = LayerwiseModel(Checkpoint(bundle), torch.device("cpu"))
    return lambda tokens: SimpleNamespace(logits=model.logits(last_hidden(model, tokens.tolist()))[None])


@pytest.mark.parametrize("family", family_cases(among=FAMILIES, quick=["llama", "qwen3_moe"]))
def test_it_computes_what_its_weights_say(serve, models, family):
    served = serve(bundle := models.bundle(family, preset="w4a16", group_size=8))
    assert served.error_against(widened(bundle)) < 0.04 < served.error_against(models.reference(family))


@pytest.mark.parametrize("family", family_cases(among=["llama", "qwen3_moe", "granitemoe"], quick=["qwen3_moe"]))
def test_a_mix_with_fp8_and_bf16_loads(serve, models, family):
    served = serve(bundle := models.bundle(family, edit=mixed, **FOUR_BITS))
    assert served.error_against(widened(bundle)) < 0.7 * served.error_against(models.reference(family))


@pytest.mark.extended
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_two_ranks_read_their_own_files(serve, models, family):
    bundle = models.bundle(family, tp=2, rank_files=True, preset="w4a16", group_size=8)
    served = serve(bundle, tensor_parallel_size=2, load_format="kiln_ranks")
    assert served.error_against(widened(bundle)) < 0.04
