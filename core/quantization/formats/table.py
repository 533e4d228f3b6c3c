"""The table of weight formats."""

from collections.abc import Callable

from kiln.core.choices import WeightFormatName
from kiln.core.numerics.devices import DeviceProfile
from kiln.core.numerics.scale_methods import ScaleMethod
from kiln.core.quantization.formats.format import WeightFormat
from kiln.core.quantization.formats.fp8 import Fp8
from kiln.core.quantization.formats.int4 import Int4

# Each is made from a scale method, a device and a group size, and takes what it needs of those.
FORMATS: dict[WeightFormatName, Callable[[ScaleMethod, DeviceProfile, int], WeightFormat]] = {
    "fp8": lambda method, device, _: Fp8(method, device),
    "int4": lambda _, __, group_size: Int4(group_size),
}
