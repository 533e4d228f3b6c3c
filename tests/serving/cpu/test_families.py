"""Every family that Kiln calibrates, through chunked prefill and replayed decode, against transformers in float32."""

import pytest
from transformers import AutoModelForCausalLM

from kiln.core.quantization.transformers_support import granite_experts
from support.tiny_models import family_cases

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", family_cases())
def test_the_original_differs_by_bf16_rounding_alone(serve, models, family):
    served = serve(models.original(family))
    assert served.error_against(models.reference(family)) < 0.02
    assert served.replayed


@pytest.mark.parametrize("family", family_cases())
def test_the_bundle_loses_as_much_as_it_does_in_transformers(serve, models, family):
    """Two roundings agree only on the error's size. There the experts' inputs stay whole, so it is a little less."""
    served, reference = serve(models.bundle(family)), models.reference(family)
    with granite_experts():
        rounded = AutoModelForCausalLM.from_pretrained(models.bundle(family), attn_implementation="eager")
    error, expected = served.error_against(reference), served.error_against(reference, rounded)
    assert 0.02 < error < 0.2 and 0.8 < error / expected < 1.4  # unrelated logits would give an error of 1.4
    assert served.replayed
