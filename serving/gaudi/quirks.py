"""The faults and gaps of vllm-gaudi that Kiln works around or refuses, by the releases that have them."""

import re
from dataclasses import dataclass
from typing import Literal

Version = tuple[int, ...]
Quirk = Literal[
    "fp8_cache",
    "flat_states",
    "hybrid_experts",
    "long_rope",
    "numbered_experts",
    "pipeline",
    "parallel_experts",
    "top_k",
    "window",
]


@dataclass(frozen=True)
class Releases:
    since: Version = (0,)
    fixed_in: Version | None = None


QUIRKS: dict[Quirk, Releases] = {
    # On Gaudi 2, Intel reports corrupt batched decoding with an FP8 KV cache (its pull request 1931).
    "fp8_cache": Releases(fixed_in=(0, 33, 0)),
    # A request for prompt logprobs kills the engine of most MoE models (1839).
    "flat_states": Releases(fixed_in=(0, 33, 0)),
    # Its vLLM cannot load the FP8 experts of Granite 4 one by one. Later ones are untried.
    "hybrid_experts": Releases(fixed_in=(0, 27, 0)),
    # Past Phi-3's original context, LongRoPE's positions start again from 0 (1820).
    "long_rope": Releases(fixed_in=(0, 33, 0)),
    # Granite MoE's experts are no longer read under the names w1, w2 and w3.
    "numbered_experts": Releases(since=(0, 30, 0)),
    # Nothing passes activations between pipeline stages.
    "pipeline": Releases(),
    # compressed-tensors' experts do not gather the tokens of data parallel ranks.
    "parallel_experts": Releases(),
    # The weights of the chosen experts are always brought to a sum of 1, unless routing is by groups.
    "top_k": Releases(),
    # Decoding ignores a sliding window that all layers have.
    "window": Releases(),
}


def has_quirk(quirk: Quirk, plugin: str | None) -> bool:
    """Whether that version of vllm-gaudi has it. One that is not known counts as the oldest."""
    releases, version = QUIRKS[quirk], version_numbers(plugin or "")
    return releases.since <= version and (releases.fixed_in is None or version < releases.fixed_in)


def version_numbers(version: str) -> Version:
    """A version's first three numbers. Builds append more, as in 1.24.1.482, 1.24.1-1ef9e1a and 2.11.0a0+git."""
    release = re.match(r"v?(\d+(?:\.\d+){0,2})", version)
    return (*map(int, release[1].split(".")), 0, 0)[:3] if release else (0, 0, 0)
