"""Let transformers load a Granite MoE bundle. Every other family's loads without this."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightConverter


@contextmanager
def granite_experts() -> Iterator[None]:
    """Make `from_pretrained` load Granite's FP8 experts, within this block.

    transformers applies FP8 scales only to experts stored one by one, and for Granite knows only stacked ones.
    A bundle names them as Mixtral does, so Mixtral's converters serve. Left in place, they would change saving too.
    """
    usual = get_checkpoint_conversion_mapping("granitemoe")
    mixtral = [step for step in get_checkpoint_conversion_mapping("mixtral") if isinstance(step, WeightConverter)]
    register_checkpoint_conversion_mapping("granitemoe", usual + mixtral, overwrite=True)
    try:
        yield
    finally:
        register_checkpoint_conversion_mapping("granitemoe", usual, overwrite=True)
