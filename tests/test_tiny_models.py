from kiln.core.models.families import FAMILIES
from support import tiny_models


def test_every_family_that_kiln_knows_has_a_tiny_model():
    """Or it would never be measured, tuned, loaded or served by a test."""
    assert tiny_models.FAMILIES.keys() == FAMILIES.keys() >= set(tiny_models.TYPICAL)
