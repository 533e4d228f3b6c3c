"""transformers' own class of a model, without weights, and the names under which a checkpoint stores its tensors."""

import json
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from kiln.core.errors import InputError

FINAL_NORMS = ("norm", "norm_f", "ln_f", "final_layer_norm", "final_layernorm")


def parse_config(raw_config: dict[str, Any]) -> Any:
    """Fill in the family's defaults. Only transformers' own classes are used, never code from the checkpoint."""
    import transformers

    model_type = raw_config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"config.json has model_type {model_type!r}, which transformers {transformers.__version__} does not know, "
            "and Kiln runs no code from a checkpoint. Give the model in transformers' own format, or upgrade that."
        )
    try:
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(raw_config), object_hook=_special_float))
        getattr(config.get_text_config(), "num_attention_heads", 0)  # raises if there are two, or it varies by layer
        return config
    except Exception as error:  # its validators raise several unrelated types
        detail = " ".join(str(error).split())
        raise InputError(
            f"config.json is not a valid {model_type} config, or none that Kiln can read: {detail}"
        ) from None


def _special_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity as an object."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def auto_class(config: Any) -> Any:
    import transformers

    sees = hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if config.is_encoder_decoder or not (sees or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise InputError(f"A {config.model_type} model is no decoder that writes text, so Kiln cannot judge it.")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


class Blueprint:
    """The model on the meta device. A path is a module's name in it, which a checkpoint may store otherwise."""

    def __init__(self, config: Any, **options: Any) -> None:
        build = auto_class(config).from_config
        try:
            with torch.device("meta"):
                self.model: Any = build(config, trust_remote_code=False, **options).eval()
        except Exception as error:  # whatever a module makes of a value that it cannot use
            raise InputError(
                f"transformers cannot build a model from this config.json ({error!r:.200}). Correct it."
            ) from None
        self.paths: dict[nn.Module, str] = {module: path for path, module in self.model.named_modules()}
        self.embedding, self.head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        self.decoder: Any = self.model.get_submodule(self.paths[self.embedding].rpartition(".")[0])
        children = dict(self.decoder.named_children())
        lists = [child for child in children.values() if isinstance(child, nn.ModuleList)]
        self.final_norm: Any = next((children[name] for name in FINAL_NORMS if name in children), None)
        if len(lists) != 1 or self.final_norm is None or self.head is None:
            raise InputError(
                f"Kiln finds no embedding, single list of layers, final norm and head in {type(self.model).__name__}, "
                "so it cannot run that a layer at a time."
            )
        self.layers: nn.ModuleList = lists[0]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By their paths."""
        return dict(self.model.state_dict())

    @cached_property
    def stored(self) -> dict[str, str]:
        """Path -> name in a checkpoint, for each tensor that is stored as it is. Experts mostly are not."""
        plain = {path: one for path, one in self.tensors.items() if not (one.ndim == 3 and ".experts." in path)}
        paths = {id(tensor): path for path, tensor in plain.items()}
        return {paths[id(tensor)]: name for name, tensor in self.as_saved(plain).items() if id(tensor) in paths}

    def stored_name(self, path: str) -> str:
        if path not in self.stored:
            raise InputError(f"transformers rearranges {path} as it loads it, and Kiln cannot write that back.")
        return self.stored[path]

    def module_name(self, module: nn.Module) -> str:
        """A checkpoint's name for a module that has a weight."""
        return self.stored_name(f"{self.paths[module]}.weight").removesuffix(".weight")

    def as_saved(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the modules' names and layout, in which experts are stacked, to those of a published checkpoint."""
        from transformers.core_model_loading import revert_weight_conversion

        self.model._weight_conversions = self._conversions
        return dict(revert_weight_conversion(self.model, tensors))

    @cached_property
    def _conversions(self) -> list[Any]:
        """A tower keeps the prefix that published checkpoints have, and that vLLM wants. A new save would drop it."""
        from transformers.conversion_mapping import get_model_conversion_mapping

        towers = [self.paths[tower].rpartition(".")[2] for tower in self.towers()]
        every = get_model_conversion_mapping(self.model, add_legacy=False)
        return [one for one in every if type(one).__name__ != "PrefixChange" or one.scope_prefix in towers]

    def towers(self) -> list[nn.Module]:
        """The parts with weights beside the decoder and its head: what encodes images and audio."""
        found, holder = [], self.model
        for name in self.paths[self.decoder].split("."):
            others = (child for child in holder.children() if child not in (getattr(holder, name), self.head))
            found += [child for child in others if any(True for _ in child.parameters())]
            holder = getattr(holder, name)
        return found


def blueprint_of(raw_config: dict[str, Any]) -> Blueprint:
    """One that is shared, and so must not be changed."""
    return _shared(json.dumps(raw_config))


@lru_cache(maxsize=4)
def _shared(config: str) -> Blueprint:
    return Blueprint(parse_config(json.loads(config)))
