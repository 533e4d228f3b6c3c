"""Imports vLLM once, then forks for each job, since importing takes longer than loading and running a tiny model.

Each line of standard input names a folder that holds `job.json`. The fork leaves `answers.pickle` and `log` there, and
its exit status goes to standard output.
"""

import gc
import json
import os
import pickle
import sys
import traceback
from pathlib import Path

REPLIES = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # vLLM logs to standard output


def describe(request):
    (answer,) = request.outputs

    def by_token(positions):
        return [{token: entry.logprob for token, entry in position.items()} for position in positions if position]

    return {
        "prompt": request.prompt_token_ids,
        "tokens": list(answer.token_ids),
        "logprobs": by_token(answer.logprobs or []),
        "prompt_logprobs": by_token(request.prompt_logprobs or []),
        "cached_tokens": request.num_cached_tokens,
    }


def watch_loading():
    """A dict whose values, once vLLM has loaded its model, are the names of the tensors that it never read."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader as Loader

    unread, alive, offer, load = {}, [], Loader.get_all_weights, Loader.load_weights

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            for one in () if operator.is_view else tree_leaves(arguments):
                if isinstance(one, Tensor):
                    unread.pop(one.untyped_storage().data_ptr(), None)
            return operator(*arguments, **options or {})

    def offered(*arguments):
        for name, tensor in offer(*arguments):
            alive.append(own := tensor.clone())
            unread[own.untyped_storage().data_ptr()] = name
            yield name, own

    def watched(*arguments):
        with Reads():
            load(*arguments)

    if os.environ.get("WATCH_LOADING"):
        Loader.get_all_weights, Loader.load_weights = offered, watched
    return unread


def load_draft(engine):
    """Load the draft model as a server that speculates does."""
    from vllm.config import SpeculativeConfig, set_current_vllm_config
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors as stock
    from vllm.model_executor.model_loader import get_model

    from kiln.serving.cpu import quantization

    quantization.CacheScales = stock.CompressedTensorsKVCacheMethod  # which gives a draft's cache the scale 1
    config = engine.llm_engine.vllm_config
    config.speculative_config = speculative = SpeculativeConfig(
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
        method="mtp",
        num_speculative_tokens=1,
    )
    with set_current_vllm_config(config):
        get_model(vllm_config=config, model_config=speculative.draft_model_config)


def run(folder):
    job = json.loads((folder / "job.json").read_text())
    os.environ.update(job["env"])
    unread = watch_loading()
    engine = LLM(**job["engine"])
    if os.environ.get("LOAD_DRAFT"):
        unread.clear()
        load_draft(engine)
    (folder / "unread.json").write_text(json.dumps(sorted(unread.values())))
    answers = []
    for requests in job["rounds"]:
        if "messages" in requests[0]:
            ask, prompts = engine.chat, [request.pop("messages") for request in requests]
        else:
            ask, prompts = engine.generate, [{"prompt_token_ids": request.pop("prompt")} for request in requests]
        outputs = ask(prompts, [SamplingParams(**request) for request in requests], use_tqdm=False)
        answers.append([describe(output) for output in outputs])
    (folder / "answers.pickle").write_bytes(pickle.dumps(answers))
    engine.llm_engine.engine_core.shutdown()


def run_in_fork(folder):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    status = 1
    try:
        run(folder)
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    import vllm.entrypoints.common.cli_args
    import vllm.model_executor.models.transformers
    from torch import Tensor
    from torch.utils._pytree import tree_leaves
    from vllm import LLM, SamplingParams

    import kiln.serving.cpu.worker  # noqa: F401

    vllm.plugins.load_general_plugins()
    gc.freeze()  # vLLM collects garbage several times while it starts
    gc.unfreeze = lambda: None  # and twice as it ends
    for line in sys.stdin:
        print(run_in_fork(Path(line.rstrip("\n"))), file=REPLIES, flush=True)
