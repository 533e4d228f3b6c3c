"""vLLM's CPU model runner, with the native operators installed."""

from typing import Any

from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from kiln.serving.cpu.layers import install_operators


class KilnRunner(StandaloneCPUModelRunner):
    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        install_operators(self.model)

    def reload_weights(self, *arguments: Any, **options: Any) -> None:
        raise NotImplementedError("Kiln's CPU backend packs weights as it loads them; restart the server instead")
