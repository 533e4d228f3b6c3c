"""What each Gaudi generation can hold in E4M3, and which scales it applies at no cost."""

from dataclasses import dataclass

from kiln.core.choices import Target


@dataclass(frozen=True)
class DeviceProfile:
    name: Target
    label: str  # for people
    habana_name: str  # as habana_frameworks and INC spell it
    folder: str  # in the calibration tree
    memory_bytes: int
    fp8_max: float
    aligned_exponents: range  # the card folds these powers of two into the exponent bias

    @property
    def aligned_scales(self) -> tuple[float, ...]:
        """The scales that cost the card nothing, smallest first."""
        return tuple(2.0**exponent for exponent in self.aligned_exponents)

    @property
    def aligned_limit(self) -> float:
        """The largest value that an aligned scale can hold."""
        return self.fp8_max * 2.0 ** self.aligned_exponents[-1]


DEVICES: dict[Target, DeviceProfile] = {
    # Gaudi 2 reserves the top exponent for infinity and NaN, so it ends at 240 where OCP's E4M3 ends at 448.
    "gaudi2": DeviceProfile(
        "gaudi2", "Gaudi 2", "GAUDI2", "g2", 96 << 30, fp8_max=240.0, aligned_exponents=range(-8, 5, 4)
    ),
    "gaudi3": DeviceProfile(
        "gaudi3", "Gaudi 3", "GAUDI3", "g3", 128 << 30, fp8_max=448.0, aligned_exponents=range(-55, 8)
    ),
}
