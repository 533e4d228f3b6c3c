"""The recipe: one frozen model behind the flags, the YAML file, the run form, cache keys and MLflow params."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, ValidationInfo, field_validator

from kiln.core.choices import (
    Backend,
    BackendChoice,
    DeviceChoice,
    Effort,
    IncOption,
    KvCache,
    NewModel,
    Precision,
    Profile,
    ScaleMethodName,
    Target,
    Until,
    WeightFormatName,
)
from kiln.core.presets import PRESETS, PresetName

PACKAGED = "builtin:"
PACKAGED_HELD_OUT, PACKAGED_SEARCH = f"{PACKAGED}evaluation", f"{PACKAGED}search"
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,99}$"
LICENCE_PATTERN = r"[\w.+-]{1,100}"  # the hub's identifiers


def _without_login(text: str) -> str:
    if re.search(r"://[^\s/:]*:\S+@", text):
        raise ValueError("a recipe is recorded, so no address in it may hold a login. Put that in the environment")
    return text


Text = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096), AfterValidator(_without_login)
]
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
# Not a path: lm-eval would load a YAML file there, which can name code.
TaskName = Name
ParserName = Name
Concurrency = Annotated[int, Field(ge=1, le=512)]
RunId = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[0-9a-f]{32}$")]
MAX_SAMPLES = 100_000
MAX_TAGS = 50
# A section may be given as the value of this one key.
SHORT_FORMS = {"data": "source", "quantization": "preset"}
MAX_TOKENS = 131_072
USUAL_SAMPLES = 512  # as in Intel's script
SPEED_KEYS = (
    *("benchmark.profile", "benchmark.prompt_tokens", "benchmark.output_tokens", "benchmark.requests"),
    *("benchmark.lower_concurrencies", "benchmark.repeats", "gate.max_slowdown"),
)
_KILNS_OWN_FLAGS = (
    *("--host", "--port", "--served-model-name", "--api-key", "--hf-token", "--max-model-len", "--max-num-seqs"),
    *("--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp", "--data-parallel-size", "-dp"),
)


DEFAULT_LIMITS: dict[WeightFormatName, dict[str, float]] = {
    "fp8": {"max_perplexity_ratio": 1.03, "min_top1_agreement": 0.90},
    "int4": {"max_perplexity_ratio": 1.12, "min_top1_agreement": 0.82},
}


def _unset(key: str) -> str:
    return f"Unset: {' and '.join(f'{limits[key]:g} for {name}' for name, limits in DEFAULT_LIMITS.items())}."


_ABBREVIATIONS = {"tp": "TP", "pp": "PP", "dp": "DP", "kl": "KL", "kv": "KV", "inc": "INC", "s": "(seconds)"}


def _form_label(key: str, _: object) -> str:
    words = " ".join(_ABBREVIATIONS.get(word, word) for word in key.split("_"))
    return words[0].upper() + words[1:]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        field_title_generator=_form_label,
        hide_input_in_errors=True,
    )


class Data(Section):
    """The text to calibrate on."""

    source: Text = Field("builtin:calibration", description="A file, a folder or a Hugging Face dataset id.")
    column: Text | None = Field(None, description="The column that holds the text, if Kiln cannot tell.")
    samples: int | None = Field(
        None,
        ge=1,
        le=MAX_SAMPLES,
        description=f"How many rows to measure. Unset: of {USUAL_SAMPLES}, as many as it takes the scales to settle.",
    )
    max_tokens: int = Field(1024, ge=2, le=MAX_TOKENS, description="Longer samples are cut to this many tokens.")
    seed: int = Field(42, ge=0, description="Decides which rows are drawn.")
    log_example: bool = Field(
        True, description="Record a sample of packaged text; of your own, only where the operator set KILN_LOG_TEXT=1."
    )

    @property
    def drawn(self) -> int:
        return self.samples or USUAL_SAMPLES


class Measuring(Section):
    """How activation ranges are measured."""

    device: DeviceChoice = Field(
        "auto", description="Where the model runs; auto is cuda where there is one, otherwise cpu."
    )
    batch_size: int = Field(32, ge=1, le=4096, description="The most samples in one forward pass.")
    precision: Precision = Field(
        "auto",
        description="What a CPU computes in. auto is bf16 where that is faster, as with AMX.",
    )
    round_samples: int | None = Field(
        None,
        ge=1,
        le=MAX_SAMPLES,
        description="How many samples pass through all layers in a round. Unset: by tokens.",
    )
    stop_when_settled: bool | None = Field(
        None,
        description="Stop after a round that left the scales as they were. Unset: unless data.samples is set.",
    )
    settle_tolerance: float = Field(0.01, ge=0, le=1, description="The share of scales that such a round may move.")
    recordings: Text | None = Field(
        None, description="A folder of measurements from cards, used in place of measuring."
    )


class Quantization(Section):
    """What is quantized, to which format, and with which scales."""

    preset: PresetName = Field(
        "tuned", description=" ".join(f"{name}: {row.summary}." for name, row in PRESETS.items())
    )
    scale_method: ScaleMethodName | None = Field(
        None, description="One of Intel Neural Compressor's. Unset: maxabs_pcs_pow2 for dynamic, otherwise maxabs_hw."
    )
    group_size: int = Field(128, ge=8, le=65_536, multiple_of=8, description="The 4-bit weights that share a scale.")
    cards: int | None = Field(
        None, ge=1, le=1024, description="For the preset auto: it must fit this many cards, with 4 bits if need be."
    )
    effort: Effort = Field(
        "standard", description="thorough rounds against the whole model's KL, and takes several times as long."
    )
    sensitivity: bool = Field(
        False, description="Rank layers by the damage that rounding does. keep_share and max_kl imply it."
    )
    keep_share: float | None = Field(None, ge=0, lt=1, description="Keep the worst weights in BF16, up to this share.")
    max_kl: float | None = Field(None, gt=0, description="Keep the worst in BF16 until the estimated KL is this low.")
    kv_cache: Literal["auto", KvCache] = Field(
        "auto",
        description="auto is fp8 with static scales, but bf16 for Gaudi 2 unless vllm-gaudi 0.33 or later is here.",
    )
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
        return self.scale_method or PRESETS[self.preset].scale_method

    @property
    def tunes(self) -> bool:
        return PRESETS[self.preset].tunes

    @property
    def searches(self) -> bool:
        return PRESETS[self.preset].searches

    @property
    def ranks_layers(self) -> bool:
        return self.sensitivity or self.keep_share is not None or self.max_kl is not None


class Serving(Section):
    """How vLLM is started."""

    backend: BackendChoice = Field(
        "auto",
        description="auto is hpu where a card is found, otherwise cpu, or simulated for a model that does not fit.",
    )
    tp: int = Field(1, ge=1, le=1024, description="Tensor parallel size.")
    pp: int = Field(1, ge=1, le=1024, description="Pipeline parallel size.")
    dp: int = Field(1, ge=1, le=1024, description="Data parallel size: copies of the model, each on its own cards.")
    rank_files: bool = Field(False, description="Also write each worker's share of the weights, for it alone to read.")
    expert_parallel: bool = Field(False, description="Give each rank whole experts, not a slice of every expert.")
    port: int | None = Field(None, ge=1, le=65535, description="The candidate's port while it is benchmarked.")
    boot_timeout_s: int = Field(900, ge=1, description="How long a booting server may go without progress.")
    max_model_len: int | None = Field(
        None,
        ge=16,
        le=1 << 20,
        description="The served limit, in tokens. Unset: long_tokens, or what your longest request needs.",
    )
    max_num_seqs: int | None = Field(None, ge=1, le=4096, description="The most requests that vLLM runs at once.")
    buckets: Text | None = Field(
        None, description="On Gaudi: a bucket file, or `derive` for one made from the data. Unset: the plugin's own."
    )
    tool_parser: ParserName | None = Field(
        None, description="vLLM's parser of this model's tool calls, such as hermes. Without one, tools are refused."
    )
    reasoning_parser: ParserName | None = Field(
        None, description="vLLM's parser that sets this model's reasoning apart from its reply, such as qwen3."
    )
    extra_flags: tuple[Text, ...] = Field((), description="More arguments for vLLM, such as --enforce-eager.")

    @field_validator("extra_flags")
    @classmethod
    def _split_and_check(cls, flags: tuple[str, ...]) -> tuple[str, ...]:
        """A row may hold a flag with its value. Keys would be recorded with the run."""
        words = tuple(word for row in flags for word in (row.split(None, 1) if row.startswith("-") else [row]))
        if own := [word for word in words if word.partition("=")[0].replace("_", "-") in _KILNS_OWN_FLAGS]:
            raise ValueError(f"{own[0].partition('=')[0]} has a key of its own, is set by Kiln, or holds a secret")
        return words

    @property
    def parsers(self) -> dict[str, Any]:
        return self.model_dump(include={"tool_parser", "reasoning_parser"}, exclude_none=True)

    @property
    def cards(self) -> int:
        return self.tp * self.pp * self.dp


class Benchmark(Section):
    """What the original and the candidate are asked."""

    source: Text | None = Field(
        None, description="Held-out text: a file, a folder or a dataset id. Unset: a part of your data.source."
    )
    column: Text | None = Field(None, description="The column that holds the text, if Kiln cannot tell.")
    samples: int = Field(64, ge=1, le=MAX_SAMPLES, description="How many rows to score at first.")
    max_samples: int | None = Field(
        None,
        ge=1,
        le=MAX_SAMPLES,
        description="While the verdict is not clear, the rows are doubled up to this many. Unset: four times samples.",
    )
    max_tokens: int = Field(1024, ge=2, le=MAX_TOKENS, description="Longer samples are cut to this many tokens.")
    reply_tokens: int = Field(
        128, ge=2, le=4096, description="The longest reply that the original writes, to a chat that has none."
    )
    fresh_source: Text | None = Field(None, description="A second held-out set, such as new traffic, judged apart.")
    long_samples: int = Field(
        4, ge=0, le=256, description="How many long texts, joined from samples, fill the served limit."
    )
    long_tokens: int = Field(
        4096, ge=16, le=1 << 20, description="The least served limit, if serving.max_model_len is unset."
    )
    continuations: int = Field(64, ge=1, le=MAX_SAMPLES, description="How many samples are continued greedily.")
    continuation_tokens: int = Field(64, ge=2, le=4096, description="The length of each continuation.")
    top_logprobs: int = Field(10, ge=1, le=20, description="How many likeliest tokens the KL is estimated from.")
    cases: Text | None = Field(None, description="A file of your own tests: chats, each with what its reply must do.")
    case_tokens: int = Field(512, ge=1, le=MAX_TOKENS, description="The longest reply to a case.")
    tasks: tuple[TaskName, ...] = Field((), description="lm-eval tasks, such as gsm8k.")
    task_data: Text | None = Field(None, description="A local file of the one task's problems. Unset: the hub's.")
    task_examples: Text | None = Field(None, description="A local file of few-shot examples. Unset: task_data.")
    task_shots: int = Field(5, ge=0, le=64, description="Examples before each problem.")
    task_limit: int | None = Field(None, ge=1, description="The most problems of each task. Unset: all.")
    profile: Profile = Field(
        "auto",
        description="Speed: full has three workloads, quick the mixed one alone. "
        "auto is full, but off a card only a short check, unless a key for speed is set.",
    )
    prompt_tokens: int = Field(512, ge=1, le=MAX_TOKENS, description="Speed: tokens in each mixed prompt.")
    output_tokens: int = Field(128, ge=2, le=MAX_TOKENS, description="Speed: tokens generated for each of those.")
    requests: int = Field(
        32, ge=1, le=MAX_SAMPLES, description="Speed: prompts in each repeat, at the top concurrency."
    )
    concurrency: Concurrency = Field(
        8, description="The most requests in flight at once, for speed and for the check under load."
    )
    lower_concurrencies: tuple[Concurrency, ...] | None = Field(
        None, description="Speed: other levels. Unset: 1 and half the top in the full profile, none in the quick."
    )
    repeats: int = Field(3, ge=2, le=100, description="Speed: how often each workload is timed.")
    reuse: bool = Field(True, description="Take the candidate's results from the cache, if nothing has changed.")

    @property
    def budget(self) -> int:
        """The most held-out rows that are judged."""
        return max(self.samples, self.max_samples or min(4 * self.samples, MAX_SAMPLES))


class Gate(Section):
    """The limits that a candidate must keep."""

    max_perplexity_ratio: float | None = Field(
        None, gt=0, description=f"Candidate's perplexity over the original's. {_unset('max_perplexity_ratio')}"
    )
    min_top1_agreement: float | None = Field(
        None,
        ge=0,
        le=1,
        description=f"Share of positions where both would choose the same token. {_unset('min_top1_agreement')}",
    )
    defaults: WeightFormatName | None = Field(
        None, description="Whose limits those two are when unset. Unset: int4 for w4a16 weights, otherwise fp8."
    )
    max_kl: float | None = Field(
        None, gt=0, description="KL from the original, in nats. Unset: the logarithm of max_perplexity_ratio."
    )
    max_kl_by_length: float | None = Field(
        None,
        gt=0,
        description="The same in each band of context lengths, while decoding, and under load. Unset: twice max_kl.",
    )
    min_greedy_agreement: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Share of decoding steps that stay on the original's path. Unset: min_top1_agreement.",
    )
    max_shortfall: float | None = Field(
        None,
        gt=0,
        description="Without logprobs: how far generated tokens fall below the reference's best, in nats. "
        "Unset: twice max_kl.",
    )
    max_task_drop: float = Field(0.03, ge=0, le=1, description="The fall in a task's score, from 0 to 1.")
    min_case_score: float = Field(
        0.5, ge=0, le=1, description="Share of the cases that must be right. None right is never a pass."
    )
    max_cases_lost: int | None = Field(
        None,
        ge=0,
        description="Cases that may be wrong though the original, or the champion, has them right. Unset: one in 20.",
    )
    max_champion_perplexity_ratio: float | None = Field(
        None,
        gt=0,
        description="Candidate's perplexity over the champion's. Unset: halfway from 1 to max_perplexity_ratio.",
    )
    max_champion_kl_ratio: float = Field(
        1.5, gt=0, description="Candidate's KL over the champion's, on prompts and while decoding."
    )
    max_scale_overshoot: float = Field(
        1.5, gt=0, description="For a scale that looks too small: the largest value seen, over the largest that fits."
    )
    max_engine_error: float = Field(
        4.0,
        ge=0,
        description="How far the served original may be from Kiln's own float32 pass, in multiples of what BF16's "
        "rounding explains. 0 skips this check.",
    )
    max_slowdown: float = Field(1.10, gt=0, description="Time for the same requests, over the champion's.")
    hold_to_earlier_engine: bool = Field(
        True, description="After a change of engine or settings, also compare with the original as it was before."
    )
    require_backend: Backend | None = Field(None, description="Promote only what passed on this backend.")
    new_model: NewModel = Field(
        "wait",
        description="With other weights or another tokenizer than the champion's, and no cases or tasks to decide: "
        "wait for approval, or promote.",
    )


class Schedule(Section):
    """For the flow `recalibrate` alone: when it runs, on what, and how much drift calls for a release."""

    cron: Text | None = Field(None, description="When to run. `0 3 * * 1` is Mondays at three.")
    timezone: Text = Field("UTC", description="An IANA name, such as Europe/Berlin.")
    traffic: Text | None = Field(None, description="A folder, or an s3:// prefix, of request logs.")
    window_hours: float = Field(168, gt=0, le=1e6, description="How far back requests count as fresh.")
    drift_samples: int = Field(64, ge=1, le=MAX_SAMPLES, description="The most requests that drift is measured on.")
    min_requests: int = Field(16, ge=2, description="With fewer fresh requests, drift is not judged.")
    max_clip_share: float = Field(1e-5, ge=0, le=1, description="Share of one module's values that newly clip.")
    max_underflow_share: float = Field(0.05, ge=0, le=1, description="Share that newly round to zero.")
    max_range_growth: float = Field(2.0, gt=0, description="A module's largest value, over calibration's.")
    max_expert_shift: float = Field(0.25, ge=0, le=1, description="Share of a layer's tokens that changed experts.")
    max_channel_shift: float = Field(
        0.1, ge=0, le=1, description="For tuned weights: share of activations that moved to other channels."
    )
    log_text: bool = Field(False, description="Record a sample of traffic too, where the operator set KILN_LOG_TEXT=1.")


class Recipe(Section):
    """Everything that decides a release."""

    format_version: Literal[1] = Field(1, description="The version of the recipe format.")
    model: Text = Field(
        description="A checkpoint or LoRA adapter: a hub id, a folder, or a models:/, runs:/ or s3:// address."
    )
    revision: Text | None = Field(None, description="A branch, tag or commit of a hub model. Runs record the commit.")
    base: Text | None = Field(
        None, description="The model that an adapter is merged into. Unset: the one that it names."
    )
    base_revision: Text | None = Field(None, description="A branch, tag or commit of that base, if it is on the hub.")
    name: Name | None = Field(
        None, description="The name in the model registry: letters, digits, - and _. Unset: model and target."
    )
    target: Target | None = Field(
        None, description="The Gaudi generation. Unset: the card that is found, otherwise gaudi2."
    )
    output: Text | None = Field(None, description="The bundle's folder. Unset: under KILN_HOME.")
    until: Until | None = Field(None, description="Stop after this stage.")
    workers: int = Field(1, ge=1, le=1024, description="Above 1, measuring and preparing are split over Ray.")
    hand_over: Text | None = Field(
        None, description="A deployment, such as promote/gaudi, that benchmarks and promotes the bundle on other hosts."
    )
    tags: tuple[Text, ...] = Field((), max_length=MAX_TAGS, description="KEY=VALUE, for the run and its version.")
    parent_run: RunId | None = Field(
        None, description="The id of the MLflow run that this one follows, such as training."
    )
    data: Data = Data()
    measure: Measuring = Measuring()
    quantization: Quantization = Quantization()
    serving: Serving = Serving()
    benchmark: Benchmark = Benchmark()
    gate: Gate = Gate()
    schedule: Schedule = Schedule()

    @field_validator("data", "measure", "quantization", "serving", "benchmark", "gate", "schedule", mode="before")
    @classmethod
    def _whole_section(cls, given: Any, info: ValidationInfo) -> Any:
        """The run form sends nothing for a section that stays folded, or its one value."""
        key = SHORT_FORMS.get(str(info.field_name))
        return {} if given is None else {key: given} if key and isinstance(given, str) else given

    @field_validator("tags", mode="before")
    @classmethod
    def _as_pairs(cls, given: Any) -> Any:
        return tag_pairs(given)

    @field_validator("tags")
    @classmethod
    def _check_tags(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        tags = {key.strip(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs)}
        if not all(value and re.fullmatch(r"\w[\w-]{0,59}([./][\w-]{1,60}){0,3}", key) for key, value in tags.items()):
            raise ValueError("write each as KEY=VALUE, with a key of letters, digits, _, - and dots")
        if any(key.lower().startswith(("kiln.", "mlflow.", "prefect.")) for key in tags):
            raise ValueError("keys that begin with kiln., mlflow. or prefect. are taken. Choose another")
        return tuple(f"{key}={value}" for key, value in tags.items())

    @property
    def tag_values(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.tags)

    @property
    def serves(self) -> bool:
        """Whether its run starts vLLM on this host."""
        return self.until in (None, "gate") and not self.hand_over

    @property
    def stops_when_settled(self) -> bool:
        stated = self.measure.stop_when_settled
        return self.data.samples is None if stated is None else stated

    @property
    def asks_for_speed(self) -> bool:
        """Whether it sets any key that only timing reads."""
        ours, usual = self.flat(), Recipe(model=self.model).flat()
        return any(ours[key] != usual[key] for key in SPEED_KEYS)

    @property
    def held_out(self) -> tuple[str, str | None]:
        """The source and the column of the text that the gate scores."""
        if self.benchmark.source:
            return self.benchmark.source, self.benchmark.column
        if is_packaged(self.data.source):
            return PACKAGED_HELD_OUT, self.benchmark.column
        return self.data.source, self.benchmark.column or self.data.column

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted key, as in `data.samples`."""
        values: dict[str, Any] = {}
        for key, value in self.model_dump(mode="json").items():
            values |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        return values


def tag_pairs(tags: Any) -> Any:
    """As a list, from a mapping or a single pair too."""
    if isinstance(tags, Mapping):
        return [f"{key}={value}" for key, value in tags.items()]
    return [tags] if isinstance(tags, str) else tags or []


def is_packaged(source: str) -> bool:
    return source.startswith(PACKAGED)


def changed(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    """With other values under these dotted keys."""
    return Recipe.model_validate(nest(recipe.flat() | dict(values)))


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, field = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[field] = value
    return nested


def model_slug(model: str) -> str:
    """The last part of a model's id or path, in the characters that MLflow accepts as a name."""
    return re.sub(r"[^a-z0-9_]+", "-", PurePath(model).name.lower()).strip("-")[:80] or "model"


def default_name(model: str, target: Target) -> str:
    """In the registry, for a recipe without one."""
    return f"{model_slug(model)}-{target}"


# A 135M model loses far more to FP8 than those people deploy, so the demo has limits of its own.
DEMO = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    revision="12fd25f77366fa6b3b4b768ec3050bf629380bac",
    data=Data(samples=32, max_tokens=512),
    benchmark=Benchmark(
        samples=16,
        max_tokens=256,
        reply_tokens=48,
        long_samples=2,
        long_tokens=1024,
        continuations=12,
        continuation_tokens=24,
        profile="quick",
        prompt_tokens=64,
        output_tokens=32,
        requests=8,
        concurrency=4,
    ),
    gate=Gate(max_perplexity_ratio=1.15, min_top1_agreement=0.80, max_kl=0.06),
)
# What the demo's limits are good for. A run that names another of these is no demo.
DEMO_SUBJECT = (
    *("model", "revision", "base", "name", "data.source", "measure.recordings"),
    *("benchmark.source", "benchmark.fresh_source", "schedule.traffic"),
)
