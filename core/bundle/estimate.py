"""What a release will need, from the config alone: memory, disk and cards."""

from dataclasses import dataclass

LIBRARY_BYTES = 1400 << 20  # torch, transformers, Prefect and MLflow
CARD_SHARE = 0.9 * 0.9  # vLLM takes 90% of a card, and vllm-gaudi keeps a tenth of that for graphs
SERVED_TOKENS = 32_768  # a card count fits if it leaves a KV cache of this many tokens
LAYOUTS_SHOWN = 4


@dataclass(frozen=True)
class Estimate:
    parameters: int
    source_bytes: int
    bundle_bytes: int  # with the per-rank files, if they are asked for
    scratch_bytes: int  # under KILN_HOME, besides the bundle
    memory_bytes: int  # the peak while measuring on a CPU and preparing
    kv_bytes_per_token: int
    fits: bool  # the bundle, on the recipe's cards
    original_fits: bool  # the benchmark serves the original on the same cards
    cards: int | None  # the fewest that hold the bundle
    layouts: list[dict[str, int]]  # tp and pp that hold the bundle, fewest cards first


def describe_layouts(estimate: Estimate) -> str:
    flags = [f"--tp {one['tp']}" + (f" --pp {one['pp']}" if one["pp"] > 1 else "") for one in estimate.layouts]
    return ", ".join(flags) or "none"
