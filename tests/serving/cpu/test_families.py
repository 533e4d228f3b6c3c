"""Every family that Kiln calibrates, through chunked prefill and decode, against transformers in float32."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from kiln.core.bundle.manifest import read_manifest
from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.models.blueprint import auto_class
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.families import FAMILIES
from kiln.core.quantization.transformers_support import granite_experts
from support.simulation import bundle_arithmetic, last_hidden
from support.tiny_models import TYPICAL, WITH_NODES, family_cases

pytestmark = pytest.mark.slow
EVERY = family_cases(among=FAMILIES, quick=(*TYPICAL, "gpt_oss", "nemotron_h", "qwen3_5_moe", "gemma4"))


@pytest.mark.parametrize("family", EVERY)
def test_the_original_differs_by_bf16_rounding_alone(serve, models, family):
    served = serve(models.original(family))
    assert served.error_against(models.reference(family)) < (0.02 if family in WITH_NODES else 0.04)
    assert served.replayed or family not in WITH_NODES


@pytest.mark.parametrize("family", EVERY)
def test_the_bundle_loses_as_much_as_it_does_in_transformers(serve, models, family):
    """Two roundings agree only on the error's size. There the experts' inputs stay whole, so it is a little less."""
    bundle, reference = models.bundle(family), models.reference(family)
    served = serve(bundle)
    if "transformers" in read_manifest(bundle).loaded_by or family in WITH_NODES:
        build = auto_class(AutoConfig.from_pretrained(bundle)).from_pretrained
        with granite_experts():
            rounded, loading = build(bundle, attn_implementation="eager", output_loading_info=True)
        assert not loading["missing_keys"]
    else:
        model = LayerwiseModel(Checkpoint(models.original(family)), torch.device("cpu"))
        fp8 = bundle_arithmetic(model.checkpoint, bundle)

        def rounded(tokens):
            return SimpleNamespace(logits=model.logits(last_hidden(model, tokens.tolist(), fp8))[None])

    error, expected = served.error_against(reference), served.error_against(reference, rounded)
    assert 0.02 < error < 0.6 and 0.8 < error / expected < 1.4  # unrelated logits would give an error of 1.4
    assert served.replayed or family not in WITH_NODES
