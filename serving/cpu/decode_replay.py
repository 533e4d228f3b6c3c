"""A model's forward pass that, in decode, repeats a recording instead of running its Python again.

There is one recording per batch size. That is sound because the runner keeps token ids, positions and everything
that attention reads in buffers that never move.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.forward_context import get_forward_context
from vllm.logger import init_logger

from kiln.kernels.replay import Recording, record, shared_workspace

logger = init_logger("vllm.kiln")

WORKSPACE_BYTES = 1 << 30
# Recording takes as long as several steps, which a batch size that is soon gone would not repay.
STEPS_BEFORE_RECORDING = 3


class DecodeReplay:
    def __init__(self, forward: Callable[..., Any]) -> None:
        self.recordings: dict[int, Recording[Any]] = {}
        self.obstacle: str | None = None
        self._forward = forward
        self._steps_seen: dict[int, int] = {}
        self._workspace = shared_workspace(WORKSPACE_BYTES)

    def __call__(self, **inputs: Any) -> Any:
        tokens = inputs["positions"].shape[0]
        batch = next(iter((get_forward_context().attn_metadata or {}).values()), None)
        if self.obstacle or batch is None or batch.lengths.shape[0] != tokens:
            return self._forward(**inputs)
        if recording := self.recordings.get(tokens):
            return recording.replay()
        self._steps_seen[tokens] = self._steps_seen.get(tokens, 0) + 1
        if self._steps_seen[tokens] <= STEPS_BEFORE_RECORDING:
            return self._forward(**inputs)
        recording = record(partial(self._forward, **inputs), self._workspace)
        if recording.obstacle:
            self.obstacle = recording.obstacle
            logger.warning("Decode steps are not replayed, which is slower: this model calls %s", self.obstacle)
        else:
            self.recordings[tokens] = recording
            logger.info_once("Decode steps are replayed, as %d operator calls", len(recording.steps))
        return recording.result
