"""vLLM's CPU model runner, with the native operators installed."""

from typing import Any

from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from kiln.serving.cpu.decode_replay import DecodeReplay
from kiln.serving.cpu.layers import install_operators
from kiln.serving.cpu.settings import REPLAY_VARIABLE, switched_on


class KilnRunner(StandaloneCPUModelRunner):
    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        install_operators(self.model)
        if switched_on(REPLAY_VARIABLE, default=True):
            self.model.forward = DecodeReplay(self.model.forward)

    def reload_weights(self, *arguments: Any, **options: Any) -> None:
        raise NotImplementedError("Kiln's CPU backend packs weights as it loads them; restart the server instead")
