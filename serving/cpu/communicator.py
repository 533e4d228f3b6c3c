"""vLLM's gloo communicator, with an all-reduce that a recorded step can repeat."""

from functools import partial

from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from kiln.kernels.replay import run_as_step


class KilnCommunicator(CpuCommunicator):
    def all_reduce(self, input_: Tensor) -> Tensor:
        run_as_step(partial(super().all_reduce, input_))  # in place
        return input_
