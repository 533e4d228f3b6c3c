"""Bring a checkpoint's tensors to the names and layout that `save_pretrained` writes by default, and vLLM loads."""

import re
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from kiln.core.checkpoint.derived import DerivedTensors
from kiln.core.checkpoint.tensors import TORCH_DTYPES, TensorInfo, Tensors
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import expert_tensors
from kiln.core.models.families import Family

# Left by DDP, torch.compile, FSDP, activation checkpointing, peft and TRL.
WRAPPERS = re.compile(
    r"^(?:(?:module|base_model\.model|pretrained_model|_orig_mod)\.)+|(?:_orig_mod|_(?:fsdp|checkpoint)_wrapped_module)\."
)
IGNORED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)")  # by vLLM too


class StoredNames:
    """What transformers knows of a model's tensors, from a model without weights."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture, self._model = architecture, architecture.blueprint.model
        self.ends = f"{architecture.embedding}.weight", f"{architecture.head}.weight"
        self.in_modules, self.as_saved = architecture.blueprint.tensors, architecture.blueprint.as_saved
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.as_saved(self.in_modules).items()}
        # vLLM takes these stacked or one by one, and `Checkpoint` checks their shapes.
        either = (one for one in architecture.experts if one.stacked and one.projections == Family.projections)
        self._either = {name for experts in either if not experts.is_biased for name in expert_tensors(experts)}

    def rename(self, tensors: DerivedTensors) -> None:
        known, prefix = self.shapes.keys() | self.in_modules.keys(), f"{self._model.base_model_prefix}."

        @lru_cache(maxsize=2)  # a layer's two stacks
        def split(name: str, read: Callable[[], Tensor]) -> dict[str, Tensor]:
            return self.as_saved({name: read()})

        for stored in [name for name in tensors.info if name not in self.shapes and name not in self._either]:
            bare = WRAPPERS.sub("", stored)
            name = next((name for name in (bare, prefix + bare, bare.removeprefix(prefix)) if name in known), bare)
            if name == stored and name not in known:
                continue
            info, read = tensors.pop(stored)
            parts = {name: (info, read)}
            if name not in self.shapes and name in known and info.shape == self.in_modules[name].shape:
                empty = torch.empty(info.shape, dtype=TORCH_DTYPES.get(info.dtype), device="meta")
                whole = partial(split, name, read)
                parts = {
                    part: (TensorInfo.of(piece, info.file), partial(_part, whole, part))
                    for part, piece in self.as_saved({name: empty}).items()
                }
            for part, made in parts.items():
                if part in tensors.info:
                    raise InputError(
                        f"{tensors.folder} has {part} twice, once as {stored}. Keep the files of one save."
                    )
                tensors.put(part, *made)

    def check(self, tensors: Tensors) -> None:
        """Refuse tensors that vLLM would not load, and name the likeliest cause."""
        folder, architecture = tensors.folder, self.architecture
        if unmerged := next((name for name in tensors.info if ".lora_" in name or ".base_layer." in name), None):
            raise InputError(
                f"{folder} holds a model whose LoRA adapter was not merged, as {unmerged} shows. "
                "Save the adapter alone "
                "with peft's save_pretrained and give that, or save the result of merge_and_unload()."
            )
        if empty := next(
            (name for name in self.shapes if name in tensors.info and not tensors.info[name].nbytes), None
        ):
            raise InputError(
                f"{empty} in {folder} is empty, as when DeepSpeed ZeRO-3 saves without gathering the weights. "
                "Gather them from the trainer's shards with its zero_to_fp32.py."
            )
        unused = [IGNORED, *(self._model._keys_to_ignore_on_load_unexpected or ())]
        for name in sorted(tensors.info.keys() - self.shapes.keys() - self._either):
            if not (any(re.search(pattern, name) for pattern in unused) or architecture.is_draft(name)):
                raise InputError(f"{folder / tensors.info[name].file} holds {name}, {self._why_extra(name)}")
        for name, shape in self.shapes.items():
            is_tied = architecture.tied and name == self.ends[1]
            if name == self.ends[1] and not is_tied and name not in tensors.info:
                raise InputError(
                    f"{folder} has no {name}. If the model shares it with its embedding, set tie_word_embeddings to "
                    "true in config.json. An embedding model has none, and Kiln cannot judge one."
                )
            if not (is_tied or name in self._either) and (found_shape := tensors.describe(name).shape) != shape:
                cure = f"The config and the weights in {folder} must come from the same model."
                if name in self.ends and found_shape[1:] == shape[1:]:
                    cure = f"If tokens were added, set vocab_size to {found_shape[0]}."
                raise InputError(f"{name} has shape {list(found_shape)}, but config.json implies {list(shape)}. {cure}")

    def _why_extra(self, name: str) -> str:
        model, depth = type(self._model).__name__, len(self.architecture.layers)
        number = name.removeprefix(self.architecture.layers[0].name.removesuffix("0")).partition(".")[0]
        if number.isdecimal() and int(number) >= depth:
            return f"but config.json has {depth} layers. Correct num_hidden_layers, or remove those tensors."
        if name.removesuffix("bias") + "weight" in self.shapes:
            return (
                "but config.json announces no such bias. Set attention_bias or mlp_bias there, if the family has them."
            )
        return (
            f"which a {model} does not have, and vLLM would refuse it. If it is an extra head, remove it: "
            "load the model with AutoModelForCausalLM, and save it again in a new folder."
        )


def _part(whole: Callable[[], dict[str, Tensor]], name: str) -> Tensor:
    return whole()[name].clone()  # safetensors refuses views of one storage
