"""How much work tuning may do. Free of heavy imports."""

from dataclasses import dataclass

from kiln.core.choices import Effort
from kiln.core.host.accelerators import DeviceName


@dataclass(frozen=True)
class Budget:
    share: float  # tokens to tune on, over those that the samples hold
    least_tokens: int
    most_tokens: int  # bounds memory: one layer's inputs are held for all of them
    block: int  # columns that are rounded together
    stages: int  # steps in which a block is rounded
    row_slices: int  # steps in which rows are rounded, where they too can make up for each other
    whole_model: bool = False  # whether a backward pass says what each output does to the KL

    def tokens(self, offered: int) -> int:
        return min(max(int(self.share * offered), self.least_tokens), self.most_tokens)


BUDGETS: dict[Effort, Budget] = {
    "standard": Budget(share=0.5, least_tokens=7168, most_tokens=32_768, block=64, stages=4, row_slices=8),
    "thorough": Budget(
        share=1.25, least_tokens=32_768, most_tokens=131_072, block=192, stages=16, row_slices=16, whole_model=True
    ),
}


@dataclass(frozen=True)
class TuneSettings:
    device: DeviceName = "cpu"
    effort: Effort = "standard"
    bf16: bool = False  # whether a CPU computes in it
