"""Every family that Kiln calibrates, through chunked prefill and replayed decode, against transformers in float32."""

import pytest

from kiln.core.models.families import FAMILIES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", FAMILIES)
def test_the_original_differs_by_bf16_rounding_alone(serve, models, family):
    served = serve(models.original(family))
    assert served.error_against(models.reference(family)) < 0.02
    assert served.replayed


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bundle_differs_by_fp8_rounding_alone(serve, models, family):
    served = serve(models.bundle(family))
    assert 0.02 < served.error_against(models.reference(family)) < 0.2  # unrelated logits would give 1.4
    assert served.replayed
