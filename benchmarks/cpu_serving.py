"""A bundle on the cpu backend, streamed over HTTP, beside this machine's limits and llama.cpp Q8_0.

    .venv/bin/python benchmarks/cpu_serving.py BUNDLE [--original ORIGINAL] [--peer ORIGINAL] [--new-tokens 128]

ORIGINAL is the bundle's source, as a hub id or a folder. `--original` serves it in BF16 on the same backend, and
`--peer` in llama.cpp, for which cpu_llama_peer.py says what to install. A figure is the median over the repeats, and
its time runs from sending the first request to the last token of the last. The engines take turns, so that all meet
the same machine. The exit status is 1 if a share of the limit is below its floor.
"""

import argparse
import random
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import astuple, dataclass
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import median

from cpu_limits import Limits, measure_limits, seconds
from models import fetch_model

from kiln.core.checkpoint.files import read_json_object
from kiln.core.evaluation.client import Completions
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import Checkpoint
from kiln.kernels.registry import describe_choice
from kiln.serving.describe import describe_model
from kiln.serving.environment import set_library_defaults
from kiln.serving.launch import build_launch
from kiln.serving.process.ports import claim_port
from kiln.serving.process.server import Server

Generate = Callable[[list[list[int]], int], list[list[int]]]  # prompts, new tokens -> the tokens of each answer
MAX_LENGTH = 768
SENTENCE = "The capital of France is Paris, and the capital of Italy is"


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    prompt_tokens: int
    new_tokens: int
    floor: float  # share of the limit

    @property
    def is_prefill(self) -> bool:
        return self.new_tokens == 1

    def tokens_per_second(self, generate: Generate, vocabulary: int, seed: int) -> float:
        """Each seed gives other prompts, so the prefix cache never helps."""
        generator = random.Random(f"{self.name} {seed}")
        prompts = [generator.choices(range(vocabulary), k=self.prompt_tokens) for _ in range(self.requests)]
        counted = self.requests * (self.prompt_tokens if self.is_prefill else self.new_tokens)
        return counted / seconds(partial(generate, prompts, self.new_tokens))

    def limit(self, architecture: Architecture, limits: Limits) -> float:
        """Tokens per second if only the FP8 weights and the BF16 head were read, or only the products computed."""
        weights = sum(linear.shape[0] * linear.shape[1] for layer in architecture.layers for linear in layer.linears)
        for experts in architecture.experts:
            weights += architecture.config.num_experts_per_tok * 3 * experts.width * architecture.hidden
        head = architecture.config.vocab_size * architecture.hidden
        if self.is_prefill:
            attention = self.prompt_tokens * architecture.heads * sum(one.head_size for one in architecture.layers)
            return limits.flops / (2 * (weights + attention))
        return min(self.requests * limits.bytes_read / (weights + 2 * head), limits.flops / (2 * (weights + head)))


def generate_over_http(client: Completions, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    def answer(prompt: list[int]) -> list[int]:
        chunks = client.stream(prompt, max_tokens=new_tokens, ignore_eos=True, return_token_ids=True)
        tokens = [token for chunk in chunks for choice in chunk["choices"] for token in choice["token_ids"]]
        if len(tokens) != new_tokens:
            raise RuntimeError(f"the server sent {len(tokens)} of {new_tokens} tokens")
        return tokens

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(answer, prompts))


def serve(folder: Path, log: Path, servers: ExitStack) -> Generate:
    deployment = describe_model(folder, "model", 1, ["--max-model-len", str(MAX_LENGTH)], check_files=False)
    launch = build_launch(deployment, "cpu", claim_port())
    servers.enter_context(Server("vLLM", launch, log)).wait_until_ready(600)
    return partial(generate_over_http, servers.enter_context(closing(Completions(launch.url, deployment.name))))


def load_peer(original: str, scratch: Path, requests: int) -> tuple[str, Generate]:
    import cpu_llama_peer as peer

    checkpoint = Checkpoint(fetch_model(original))
    if checkpoint.architecture.config.model_type not in peer.FAMILIES:
        sys.exit(f"--peer converts only these families: {', '.join(peer.FAMILIES)}")
    peer.write_q8_0(checkpoint, scratch / "peer.gguf")
    engine = peer.LlamaCpp(scratch / "peer.gguf", describe_choice().threads, requests, MAX_LENGTH)
    return f"llama.cpp (llama-cpp-python {peer.VERSION})", engine.generate


def show_answers(engines: dict[str, Generate], bundle: Path) -> None:
    """Warms each engine up, and lets the reader see that it computes the real model."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(bundle)
    for name, generate in engines.items():
        print(f"{name}: {SENTENCE}{tokenizer.decode(generate([tokenizer.encode(SENTENCE)], 8)[0])!r}")


def compare(engines: dict[str, Generate], workloads: list[Workload], bundle: Path, repeats: int) -> bool:
    """Prints the table. Returns whether the first engine reached every floor."""
    config = read_json_object(bundle / "config.json")
    config.pop("quantization_config", None)
    architecture, choice = Architecture(config), describe_choice()
    print(f"\n{choice.variant} kernels on {choice.threads} threads")
    reached = True
    for workload in workloads:
        machines, rates = [], {name: list[float]() for name in engines}
        for seed in range(repeats):
            machines.append(measure_limits())  # anew each time, because a shared machine's speed drifts
            for name, generate in engines.items():
                rates[name].append(workload.tokens_per_second(generate, config["vocab_size"], seed))
        limits = [workload.limit(architecture, machine) for machine in machines]
        typical = Limits(*map(median, zip(*map(astuple, machines), strict=True)))
        print(f"{workload.name}: limit {median(limits):.1f} tokens/s ({typical}), floor {workload.floor:.0%}")
        shares = [median(map(truediv, runs, limits)) for runs in rates.values()]
        for (name, runs), share in zip(rates.items(), shares, strict=True):
            print(f"  {median(runs):7.1f} tokens/s {share:5.0%}  ({min(runs):.1f} to {max(runs):.1f})  {name}")
        reached &= shares[0] >= workload.floor
    return reached


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--original")
    parser.add_argument("--peer", metavar="ORIGINAL")
    parser.add_argument("--new-tokens", type=int, default=128, choices=range(2, MAX_LENGTH - 8), metavar="N")
    parser.add_argument("--repeats", type=int, default=5, choices=range(1, 100), metavar="N")
    args = parser.parse_args()
    workloads = [
        Workload("Decode, 1 request", 1, 8, args.new_tokens, floor=0.75),
        Workload("Decode, 16 requests", 16, 8, args.new_tokens, floor=0.75),
        Workload("Prefill, 512 tokens", 1, 512, 1, floor=0.90),
    ]
    set_library_defaults()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as servers:
        engines = {"Kiln": serve(args.bundle, Path(scratch) / "bundle.log", servers)}
        if args.original:
            engines["Kiln, BF16"] = serve(fetch_model(args.original), Path(scratch) / "original.log", servers)
        if args.peer:
            name, generate = load_peer(args.peer, Path(scratch), max(workload.requests for workload in workloads))
            engines[name] = generate
        show_answers(engines, args.bundle)
        return 0 if compare(engines, workloads, args.bundle, args.repeats) else 1


if __name__ == "__main__":
    sys.exit(main())
