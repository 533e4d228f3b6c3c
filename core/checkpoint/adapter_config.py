"""A peft adapter's settings, and the model that it was trained on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import regex

from kiln.core.checkpoint.files import ADAPTER_CONFIG, read_json_object
from kiln.core.checkpoint.source import ModelSource
from kiln.core.errors import InputError

MERGE_IT = "Merge it with peft's merge_and_unload(), save the result, and give that folder."
# Settings under which an adapter is more than a sum of products. Unknown `use_*` and `*_config` ones count too.
OTHER_KINDS = {
    "use_dora": "DoRA",
    "lora_bias": "LoRA with a bias of its own (lora_bias)",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "LoRA with replicated layers",
    "target_parameters": "LoRA on stacked experts or other parameters (target_parameters)",
    "trainable_token_indices": "LoRA with trainable tokens",
}
HARMLESS = ("use_rslora", "eva_config", "runtime_config", "megatron_config")
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # PiSSA, OLoRA and others change the base too

Locate = Callable[[str, str | None], ModelSource]  # a model and its revision


@dataclass(frozen=True)
class AdapterConfig:
    base: str | None
    base_revision: str | None
    alpha: float
    alpha_by_pattern: dict[str, float]
    is_rank_stabilized: bool

    def scaling(self, module: str, rank: int) -> float:
        patterns = self.alpha_by_pattern.items()
        alpha = next((alpha for key, alpha in patterns if _pattern(key).match(module, timeout=1)), self.alpha)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)


def read_adapter_config(path: Path) -> AdapterConfig:
    config = read_json_object(path)
    switches = [key for key, on in config.items() if on and (key.startswith("use_") or key.endswith("_config"))]
    kinds = [label for key, label in OTHER_KINDS.items() if config.get(key)]
    kinds += [f"LoRA with {key}" for key in switches if key not in HARMLESS]
    if config.get("peft_type") != "LORA":
        kinds = [str(config.get("peft_type"))]
    elif (start := config.get("init_lora_weights")) not in PLAIN_STARTS:
        kinds.append(f"LoRA initialised by {start}, which changes the base weights too")
    if kinds:
        raise InputError(f"This adapter is {kinds[0]:.100}, and Kiln merges only LoRA and rsLoRA. {MERGE_IT}")
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise InputError(
            f"This adapter is for the task {config['task_type']}. Kiln can judge only models that write text."
        )
    try:
        alphas = {key: float(alpha) for key, alpha in (config.get("alpha_pattern") or {}).items() if _pattern(key)}
        base, revision = (
            str(config[key]) if config.get(key) else None for key in ("base_model_name_or_path", "revision")
        )
        return AdapterConfig(base, revision, float(config["lora_alpha"]), alphas, bool(config.get("use_rslora")))
    except (KeyError, TypeError, ValueError, AttributeError, regex.error):
        raise InputError(
            f"{path} has no valid lora_alpha or alpha_pattern. Save the adapter again with peft."
        ) from None


def with_base(source: ModelSource, base: str | None, revision: str | None, locate: Locate) -> ModelSource:
    """The source, and if it is an adapter its base: `base`, or else the one that it names."""
    if (path := source.adapter_config()) is None:
        if base or revision:
            raise InputError(
                f"{source.model} has no {ADAPTER_CONFIG}, so it is no adapter, and has no base. Remove --base."
            )
        return source
    if not base and source.has_own_weights():
        raise InputError(
            f"{source.model} holds both a model and a LoRA adapter, so it is ambiguous whether that is merged already. "
            f"If it is, remove {ADAPTER_CONFIG} and adapter_model.*. If not, add --base with the same folder."
        )
    config = read_adapter_config(path)
    if not base and source.folder and config.base and (source.folder.parent / config.base).is_dir():
        base = None if Path(config.base).is_dir() else str(source.folder.parent / config.base)
    if not (named := base or config.base):
        raise InputError(f"{source.model} is a LoRA adapter that does not name its base model. Give --base.")
    try:
        found = locate(named, revision or (None if base or Path(named).is_dir() else config.base_revision))
        found.config_path()
    except InputError as error:
        raise InputError(f"{source.model} is a LoRA adapter for {named}. {error} --base names another.") from None
    return replace(source, base=found)


def _pattern(key: str) -> "regex.Pattern[str]":
    return regex.compile(rf"(.*\.)?({key})$")
