"""All that a request leaves behind between steps, as rows in vLLM's pages.

Nothing is kept by request. A row depends only on the tokens up to its own, and lies in the page of the last of those.
So whatever vLLM does with pages (sharing a cached prefix, preempting, chunking a prompt) carries the state with it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from kiln.kernels.attention import Batch


@dataclass
class Step:
    """One forward pass, over the new tokens of several requests."""

    tokens: Tensor  # int64 [T]
    positions: Tensor  # int64 [T]
    batches: Mapping[str, Batch]  # by the name of each `Rows`
    # What a layer leaves for later ones: by its index, int32 [T, n]; and by run of tokens, bool [run, summaries].
    chosen: dict[int, Tensor] = field(default_factory=dict)
    candidates: dict[int, Tensor] = field(default_factory=dict)

    @cached_property
    def starts(self) -> list[int]:
        return list(next(iter(self.batches.values())).query_starts.tolist())

    @cached_property
    def requests(self) -> Tensor:
        """[T]: each token's request."""
        return torch.repeat_interleave(torch.tensor(self.starts).diff())


@dataclass
class Rows:
    name: str
    width: int
    dtype: torch.dtype
    tokens_per_row: int = 1
    is_recent: bool = True  # only the rows of the last `recent_tokens` are ever read again
    pages: Tensor = field(init=False)  # [blocks, rows per block, width], from whoever owns the memory

    def read(self, step: Step, requests: Tensor | int, rows: Tensor) -> Tensor:
        return self.pages[self._places(step, requests, rows)]

    def write(self, step: Step, requests: Tensor, rows: Tensor, values: Tensor) -> None:
        self.pages[self._places(step, requests, rows)] = values.to(self.dtype)

    def _places(self, step: Step, requests: Tensor | int, rows: Tensor) -> tuple[Tensor, Tensor]:
        per_block = self.pages.shape[1]
        return step.batches[self.name].block_table[requests, rows // per_block].long(), rows % per_block
