import json
import os
import pickle
import random
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from select import select

import pytest
import torch
from safetensors.torch import load_file, save_file

from kiln.serving.cpu import settings
from kiln.serving.environment import TELEMETRY_OFF
from kiln.serving.ranks.entry import LOAD_FORMAT, SWITCH_VARIABLE
from support.bundles import make_bundle
from support.tiny_models import SHAPE, save_tiny_model, whole_model

VOCABULARY = SHAPE["vocab_size"]
JOB_TIMEOUT_S = 600
ENGINE = {
    "dtype": "bfloat16",
    "block_size": settings.BLOCK_SIZE,
    "kv_cache_memory_bytes": 1 << 24,
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 64,  # so that the longer prompts come in chunks, beside other requests' decoding
    "max_logprobs": VOCABULARY,
}


@dataclass
class Served:
    rounds: list[list[dict]]
    log: str
    unread: list[str]  # tensors, if the job had WATCH_LOADING in its environment

    @property
    def replayed(self):
        return "Decode steps are replayed" in self.log and "not replayed" not in self.log

    def logprobs(self):
        """[positions, vocabulary], over every prompt and answer of the first round."""
        rows = [row for answer in self.rounds[0] for row in answer["prompt_logprobs"] + answer["logprobs"]]
        return torch.tensor([[row[token] for token in range(VOCABULARY)] for row in rows])

    def logprobs_of(self, model):
        """A transformers model's, on the same text."""
        with torch.no_grad():
            texts = [torch.tensor([answer["prompt"] + answer["tokens"][:-1]]) for answer in self.rounds[0]]
            return torch.cat([model(text).logits[0] for text in texts]).float().log_softmax(dim=-1)

    def error_against(self, model, other=None):
        """How far the served logprobs, or `other`'s, are from a transformers model's, relative to how those vary."""
        found, expected = self.logprobs() if other is None else self.logprobs_of(other), self.logprobs_of(model)
        # Not the worst position, because a near tie in a router sends the odd token to other experts.
        return ((found - expected).norm(dim=1) / expected.std(dim=1) / VOCABULARY**0.5).quantile(0.8).item()


def scored_requests():
    """They end at different times, so the decode batch takes several sizes."""
    generator = random.Random(1)
    scores = {"temperature": 0, "ignore_eos": True, "logprobs": VOCABULARY, "prompt_logprobs": VOCABULARY}
    scores["detokenize"] = False
    return [
        {"prompt": [0, *generator.choices(range(2, 258), k=length)], "max_tokens": new_tokens, **scores}
        for length, new_tokens in [(4, 40), (44, 12), (140, 24)]
    ]


@pytest.fixture(scope="package")
def serve(tmp_path_factory):
    """serve(model, *rounds of requests, **vLLM's options) runs an engine on the plugin, in a process of its own."""
    home = tmp_path_factory.mktemp("engines")
    changes = TELEMETRY_OFF | settings.server_environment("gaudi2")
    changes |= {SWITCH_VARIABLE: "1", "VLLM_PLUGINS": f"{changes['VLLM_PLUGINS']},{LOAD_FORMAT}"}
    changes |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(home), "HF_HUB_OFFLINE": "1"}
    host = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("engine_host.py")],
        env={name: value for name, value in (os.environ | changes).items() if value is not None},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )

    def run(model, *rounds, env=None, **options):
        folder = tmp_path_factory.mktemp("job")
        job = {"engine": ENGINE | options | {"model": str(model)}, "rounds": rounds or [scored_requests()]}
        (folder / "job.json").write_text(json.dumps(job | {"env": env or {}}))
        print(folder, file=host.stdin, flush=True)
        if not select([host.stdout], [], [], JOB_TIMEOUT_S)[0]:
            os.killpg(host.pid, signal.SIGKILL)
        status, log = host.stdout.readline().strip(), (folder / "log").read_text()
        if status != "0":
            raise RuntimeError(f"the engine failed:\n{log[-6000:]}")
        return Served(
            pickle.loads((folder / "answers.pickle").read_bytes()),
            log,
            json.loads((folder / "unread.json").read_text()),
        )

    with host:
        yield run
        with suppress(ProcessLookupError):
            os.killpg(host.pid, signal.SIGKILL)


class Models:
    """Tiny checkpoints, each made once."""

    def __init__(self, tmp_path_factory):
        self._new_folder = tmp_path_factory.mktemp
        self.original, self.bundle = cache(self._original), cache(self._bundle)

    def _original(self, family, **config):
        folder = save_tiny_model(self._new_folder(family), family, **config)
        # Fresh norms are all alike and fresh biases zero, which would hide one that is misplaced or left out.
        self.edit(folder, lambda _, tensor: tensor + 0.2 * torch.randn_like(tensor) if tensor.ndim == 1 else tensor)
        return folder

    def _bundle(self, family, **options):
        return make_bundle(self.original(family), self._new_folder(family) / "bundle", **options)

    def reference(self, family, **config):
        return whole_model(self.original(family, **config))

    @staticmethod
    def edit(folder, change):
        """`change(name, tensor)` gives each tensor's replacement, or None to drop it."""
        for file in folder.glob("*.safetensors"):
            changed = {name: change(name, tensor.clone()) for name, tensor in load_file(file).items()}
            save_file({name: tensor for name, tensor in changed.items() if tensor is not None}, file, {"format": "pt"})


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    return Models(tmp_path_factory)
