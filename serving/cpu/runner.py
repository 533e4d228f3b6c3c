"""vLLM's CPU model runner, with the native operators installed and decode steps replayed."""

from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu.standalone_model_runner import ExecuteModelState, StandaloneCPUModelRunner

from kiln.kernels.logprobs import top_tokens
from kiln.kernels.replay import Recording, record, shared_workspace
from kiln.serving.cpu.decode_replay import WORKSPACE_BYTES, DecodeReplay
from kiln.serving.cpu.layers import install_operators
from kiln.serving.cpu.memory import prepare_heap
from kiln.serving.cpu.settings import REPLAY_VARIABLE, switched_on
from kiln.serving.cpu.steady_decode import SteadyDecode

logger = init_logger("vllm.kiln")


class KilnRunner(StandaloneCPUModelRunner):
    execute_model_state: ExecuteModelState | None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._forwards: dict[int, Recording[Tensor]] = {}  # both by batch size
        self._greedy_heads: dict[int, Recording[Tensor]] = {}
        self._head_workspace = shared_workspace(WORKSPACE_BYTES)
        self._steady: SteadyDecode | None = None

    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        install_operators(self.model)
        prepare_heap()
        # Images reach the model as embeddings in buffers of their own.
        is_replayable = getattr(self.model, "is_replayable", True) and not self.uses_inputs_embeds
        # Recurrent layers read the batch in Python, and chunked attention gets new buffers for it in every step.
        is_replayable &= not (self.model_config.is_hybrid or self.model_config.attention_chunk_size)
        if switched_on(REPLAY_VARIABLE, default=True) and is_replayable:
            self.model.forward = replay = DecodeReplay(self.model.forward)
            config = self.vllm_config
            if not (self.use_pp or self.dp_size > 1 or self.is_pooling_model or config.kv_transfer_config):
                self._forwards = replay.recordings  # those four have more to do in every step

    def reload_weights(self, *arguments: Any, **options: Any) -> None:
        raise NotImplementedError("Kiln's CPU backend packs weights as it loads them; restart the server instead")

    @torch.inference_mode()
    def execute_model(self, step: SchedulerOutput, *arguments: Any, **options: Any) -> Any:
        if (steady := self._steady) and steady.continues_with(step):
            self.execute_model_state = ExecuteModelState(steady.batch, steady.advance(step), set(), None)
            return None
        self._steady = None
        output = super().execute_model(step, *arguments, **options)
        batch = self.execute_model_state and self.execute_model_state.input_batch
        if batch and not (batch.has_prefill or step.scheduled_new_reqs) and batch.num_tokens in self._forwards:
            self._steady = SteadyDecode(self, step, batch, self._forwards[batch.num_tokens])
        return output

    @torch.inference_mode()
    def sample_tokens(self, grammar: GrammarOutput | None) -> ModelRunnerOutput | None:
        steady = self._steady
        if not (steady and steady.greedy and grammar is None and self.execute_model_state):
            return super().sample_tokens(grammar)
        self.execute_model_state = None
        tokens = self._best_tokens(steady).numpy()
        steady.accept(tokens[:, 0])
        return ModelRunnerOutput(req_ids=steady.batch.req_ids, sampled_token_ids=tokens.tolist())

    def _best_tokens(self, steady: SteadyDecode) -> Tensor:
        def choose() -> Tensor:
            return top_tokens(self.model.compute_logits(steady.forward.result), 1)

        if head := self._greedy_heads.get(steady.batch.num_tokens):
            return choose() if head.obstacle else head.replay()  # ranks gather their logits, which is an obstacle
        logger.info_once("Greedy batches skip the sampler")
        head = self._greedy_heads[steady.batch.num_tokens] = record(choose, self._head_workspace)
        return head.result
