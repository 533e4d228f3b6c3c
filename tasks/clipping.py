"""Values beyond their scales. The gate may judge what clipping costs; what no gate can see must not clip."""

from kiln.core.calibration.report import clipped_modules, describe_clipping
from kiln.core.errors import InputError
from kiln.tasks.plan import Plan
from kiln.tasks.reporting.ranges import Ranges

CURE = "Use --scale-method maxabs_pow2, which fits any value, or list those modules in quantization.block_names."


def refuse_clipping_tree(plan: Plan, ranges: Ranges) -> None:
    """INC's files are neither tuned nor judged."""
    if clipped := clipped_modules(ranges.quantized(plan), plan.scheme.method, plan.scheme.device):
        raise InputError(f"{describe_clipping(clipped, plan.scheme.device)} They would be clipped. {CURE}")
