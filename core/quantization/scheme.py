"""Which modules are quantized, and how."""

from dataclasses import asdict, dataclass, field
from typing import Any

from kiln.core.choices import IncOption, KvCache, ScaleMethodName, Target, WeightFormatName
from kiln.core.models.architecture import Architecture
from kiln.core.models.families import Family
from kiln.core.models.layers import Experts, Linear
from kiln.core.numerics.devices import DEVICES, DeviceProfile
from kiln.core.numerics.scale_methods import SCALE_METHODS, ScaleMethod
from kiln.core.quantization.formats.format import WeightFormat
from kiln.core.quantization.formats.table import FORMATS


@dataclass(frozen=True)
class Scheme:
    target: Target
    scale_method: ScaleMethodName
    kv_cache: KvCache
    modules: frozenset[str] = frozenset()  # the linears and layers' experts whose weights Kiln rounds
    # For INC's files, and read only there: the recipe's allow and block lists by their keys, and its options.
    inc_lists: dict[str, tuple[str, ...]] = field(default_factory=dict)
    inc_options: tuple[IncOption, ...] = ()
    weight_format: WeightFormatName = "fp8"
    group_size: int = 128
    exceptions: dict[str, WeightFormatName] = field(default_factory=dict)  # the modules in another format

    @property
    def rounds_weights(self) -> bool:
        """Whether any weight is rounded. A source's own FP8 weights may be kept, with new scales for the cache only."""
        return bool(self.modules)

    @property
    def device(self) -> DeviceProfile:
        return DEVICES[self.target]

    @property
    def method(self) -> ScaleMethod:
        return SCALE_METHODS[self.scale_method]

    @property
    def formats(self) -> dict[WeightFormat, frozenset[str]]:
        """Those in use, each with its modules."""
        found: dict[WeightFormat, set[str]] = {}
        for module in sorted(self.modules):
            found.setdefault(self.format_of(module), set()).add(module)
        return {form: frozenset(modules) for form, modules in found.items()}

    @property
    def is_fp8(self) -> bool:
        """Whether all that it rounds is FP8, which is all that INC's files can describe."""
        return all(form.rounds_inputs for form in self.formats)

    @property
    def needs_method(self) -> bool:
        """Whether any scale follows from the scale method."""
        return self.kv_cache == "fp8" or self.is_fp8 or any(form.has_scale_table for form in self.formats)

    def format_of(self, module: str) -> WeightFormat:
        return FORMATS[self.exceptions.get(module, self.weight_format)](self.method, self.device, self.group_size)

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"modules": sorted(self.modules)}

    def linears(self, architecture: Architecture) -> list[Linear]:
        return [linear for layer in architecture.layers for linear in layer.linears if linear.name in self.modules]

    def experts(self, architecture: Architecture) -> list[Experts]:
        return [experts for experts in architecture.experts if experts.name in self.modules]

    def unstacks_experts(self, architecture: Architecture) -> bool:
        """Whether experts that the source stacks are stored one by one, under names that only some loaders know."""
        return any(one.stacked and one.projections != Family.projections for one in self.experts(architecture))
