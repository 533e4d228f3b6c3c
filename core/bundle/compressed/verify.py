"""Check a compressed-tensors bundle whose hashes hold: it is complete, and every scale is sane."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kiln.core.bundle.compressed.checkpoint_config import experts_pattern
from kiln.core.bundle.manifest import Manifest
from kiln.core.checkpoint.files import read_json_object
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import SOURCE_DTYPES
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS
from kiln.core.progress import Progress
from kiln.core.quantization.formats.format import WeightFormat
from kiln.core.quantization.formats.fp8 import Fp8
from kiln.core.quantization.formats.int4 import Int4


def find_tensor_problems(bundle: Path, manifest: Manifest, progress: Progress) -> list[str]:
    config, stored = read_json_object(bundle / "config.json"), TensorFiles(bundle)
    quantization = config.pop("quantization_config")
    architecture = Architecture(config)
    formats: dict[str, WeightFormat | None] = {
        target: _format_of(group["weights"], manifest)
        for group in quantization["config_groups"].values()
        for target in group["targets"]
    }
    formats |= dict.fromkeys(quantization["ignore"])

    ends = filter(None, (architecture.embedding, architecture.final_norm, not architecture.tied and architecture.head))
    problems = [f"{name}.weight is missing" for name in ends if f"{name}.weight" not in stored.info]
    groups = [(linear.members[0], linear.members) for layer in architecture.layers for linear in layer.linears]
    for layer in architecture.layers:
        if (experts := layer.experts) and (target := experts_pattern(architecture, layer)) not in quantization[
            "ignore"
        ]:
            members = [experts.members(expert) for expert in range(experts.count)]
            groups += [(target, some) for names in members for some in (names[:-1], names[-1:])]
    for done, (target, group) in enumerate(groups):
        progress(done, len(groups), "matrices")
        problems += _group_problems(stored, group, formats.get(target, formats.get("Linear")))
    if quantization["kv_cache_scheme"]:
        # vLLM silently takes 1.0 for a cache scale that is missing.
        for layer in architecture.attention_layers:
            for quantity in "qkv":
                problems += _fp8(manifest).scale_problems(stored, f"{layer.attention}.{quantity}_scale")
    return problems


def _format_of(weights: dict[str, Any], manifest: Manifest) -> WeightFormat:
    return Int4(weights["group_size"]) if weights["num_bits"] == 4 else _fp8(manifest, weights.get("block_structure"))


def _fp8(manifest: Manifest, block: list[int] | None = None) -> Fp8:
    assert manifest.scale_method, "Kiln made this kind"
    return Fp8(SCALE_METHODS[manifest.scale_method], DEVICES[manifest.target], tuple(block) if block else None)


def _group_problems(stored: TensorFiles, members: tuple[str, ...], form: WeightFormat | None) -> Iterator[str]:
    names = [f"{member}.{form.leaf if form else 'weight'}" for member in members]
    if missing := [name for name in names if name not in stored.info]:
        yield from (f"{name} is missing" for name in missing)
    elif form:
        yield from form.problems(stored, members)
    else:
        for name in (name for name in names if stored.info[name].dtype not in SOURCE_DTYPES):
            yield f"{name} is stored as {stored.info[name].dtype}, against what config.json says"
