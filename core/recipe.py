"""The recipe: one frozen model behind the flags, the YAML file, the run form, cache keys and MLflow params."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from kiln.core.choices import (
    BackendChoice,
    DeviceChoice,
    Effort,
    IncOption,
    KvCache,
    Preset,
    ScaleMethodName,
    Target,
    Until,
)

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)]
MAX_SAMPLES = 100_000
MAX_TOKENS = 131_072


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Data(Section):
    """The text to calibrate on."""

    source: Text = Field("builtin:calibration", description="A file, a folder or a Hugging Face dataset id.")
    column: Text | None = Field(None, description="The column that holds the text, if Kiln cannot tell.")
    samples: int = Field(512, ge=1, le=MAX_SAMPLES, description="How many rows to draw.")
    max_tokens: int = Field(1024, ge=2, le=MAX_TOKENS, description="Longer samples are cut to this many tokens.")
    seed: int = Field(42, ge=0, description="Decides which rows are drawn.")
    log_example: bool = Field(True, description="Log one rendered sample. Turn off for private text.")


class Measuring(Section):
    """How activation ranges are measured."""

    device: DeviceChoice = Field("auto", description="Where the model runs; auto tries hpu, cuda, then cpu.")
    batch_size: int = Field(32, ge=1, le=4096, description="The most samples in one forward pass.")
    round_samples: int = Field(128, ge=1, le=MAX_SAMPLES, description="Samples per trip through the layers.")
    stop_when_settled: bool = Field(False, description="Stop after a round that left the scales as they were.")
    settle_tolerance: float = Field(0.01, ge=0, le=1, description="The share of scales that such a round may move.")
    recordings: Text | None = Field(
        None, description="A folder of measurements from cards, used in place of measuring."
    )


class Quantization(Section):
    """What becomes FP8, and with which scales."""

    preset: Preset = Field(
        "tuned",
        description="tuned: static scales, rounding that preserves the output. dynamic: the same, with row and "
        "token scales. intel: static scales, rounding to nearest.",
    )
    scale_method: ScaleMethodName | None = Field(
        None, description="One of Intel Neural Compressor's. Unset: maxabs_pcs_pow2 for dynamic, otherwise maxabs_hw."
    )
    effort: Effort = Field("standard", description="thorough tunes on more text, and takes several times as long.")
    sensitivity: bool = Field(False, description="Rank layers by the damage that FP8 does. A budget below implies it.")
    keep_share: float | None = Field(None, ge=0, lt=1, description="Keep the worst weights in BF16, up to this share.")
    max_kl: float | None = Field(None, gt=0, description="Keep the worst in BF16 until the estimated KL is this low.")
    kv_cache: Literal["auto", KvCache] = Field("auto", description="auto is fp8 unless the lists below block it.")
    allow_names: tuple[Text, ...] = Field((), description="Regular expressions: quantize only these vLLM modules.")
    allow_types: tuple[Text, ...] = Field((), description="Class names: quantize only these vLLM modules.")
    block_names: tuple[Text, ...] | None = Field(
        None, description="Regular expressions: keep these vLLM modules in BF16. Unset: Intel's list for the family."
    )
    block_types: tuple[Text, ...] = Field((), description="Class names: keep these vLLM modules in BF16.")
    inc_options: tuple[IncOption, ...] = Field(
        (), description="Run-time switches for the QUANT_CONFIG that is written."
    )

    @property
    def chosen_method(self) -> ScaleMethodName:
        return self.scale_method or ("maxabs_pcs_pow2" if self.preset == "dynamic" else "maxabs_hw")

    @property
    def ranks_layers(self) -> bool:
        return self.sensitivity or self.keep_share is not None or self.max_kl is not None


class Serving(Section):
    """How vLLM is started."""

    backend: BackendChoice = Field("auto", description="auto is hpu where a card is found, otherwise cpu.")
    tp: int = Field(1, ge=1, le=1024, description="Tensor parallel size.")
    pp: int = Field(1, ge=1, le=1024, description="Pipeline parallel size.")
    rank_files: bool = Field(False, description="Also write each worker's share of the weights, for it alone to read.")
    expert_parallel: bool = Field(False, description="Give each rank whole experts, not a slice of every expert.")
    port: int | None = Field(None, ge=1, le=65535, description="The candidate's port while it is benchmarked.")
    boot_timeout_s: int = Field(3600, ge=1, description="How long a server may take to answer.")


class Benchmark(Section):
    """What the original and the candidate are asked."""

    source: Text = Field("builtin:evaluation", description="Held-out text: a file, a folder or a dataset id.")
    column: Text | None = Field(None, description="The column that holds the text, if Kiln cannot tell.")
    samples: int = Field(64, ge=1, le=MAX_SAMPLES, description="How many rows to score.")
    max_tokens: int = Field(1024, ge=2, le=MAX_TOKENS, description="Longer samples are cut to this many tokens.")
    prompt_tokens: int = Field(512, ge=1, le=MAX_TOKENS, description="Speed: tokens in each prompt.")
    output_tokens: int = Field(128, ge=2, le=MAX_TOKENS, description="Speed: tokens generated for each prompt.")
    requests: int = Field(32, ge=1, le=MAX_SAMPLES, description="Speed: how many prompts.")
    concurrency: int = Field(8, ge=1, le=512, description="Speed: requests in flight at once.")


class Gate(Section):
    """The limits that a candidate must keep."""

    max_perplexity_ratio: float = Field(1.03, gt=0, description="Candidate's perplexity over the original's.")
    min_top1_agreement: float = Field(
        0.90, ge=0, le=1, description="Share of positions where both models would choose the same token."
    )


class Recipe(Section):
    """Everything that decides a release."""

    format_version: Literal[1] = Field(1, description="The version of the recipe format.")
    model: Text = Field(description="A Hugging Face model id, or a checkpoint folder.")
    revision: Text | None = Field(None, description="A branch, tag or commit of a hub model. Runs record the commit.")
    name: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,99}$")] | None = Field(
        None, description="The name in the model registry: letters, digits, - and _. Unset: model and target."
    )
    target: Target | None = Field(None, description="Unset: the card that is found, otherwise gaudi2.")
    output: Text | None = Field(None, description="The bundle's folder. Unset: under KILN_HOME.")
    until: Until | None = Field(None, description="Stop after this stage.")
    data: Data = Data()
    measure: Measuring = Measuring()
    quantization: Quantization = Quantization()
    serving: Serving = Serving()
    benchmark: Benchmark = Benchmark()
    gate: Gate = Gate()

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted key, as in `data.samples`."""
        values: dict[str, Any] = {}
        for key, value in self.model_dump(mode="json").items():
            values |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        return values


def model_slug(model: str) -> str:
    """The last part of a model's id or path, in the characters that MLflow accepts as a name."""
    return re.sub(r"[^a-z0-9_]+", "-", PurePath(model).name.lower()).strip("-")[:80] or "model"


# A 135M model loses far more to FP8 than those people deploy, so the demo has limits of its own.
DEMO = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    revision="12fd25f77366fa6b3b4b768ec3050bf629380bac",
    data=Data(samples=32, max_tokens=512),
    benchmark=Benchmark(samples=16, max_tokens=256, prompt_tokens=64, output_tokens=32, requests=8, concurrency=4),
    gate=Gate(max_perplexity_ratio=1.15, min_top1_agreement=0.80),
)
