"""The process behind `inc_acceptance.py`: INC's own conversion, on a CPU that claims to be a Gaudi.

Real: INC's config parser, module selection, file loading, scale derivation and module patching.
Standing in: habana_frameworks, the FP8 cast (a saturating CPU cast), and the model, which has vLLM's class names and
one rank's weights but cannot run. One line of INC is replaced: where it divides, cards multiply by a
rounded reciprocal. Nothing is imported from Kiln.
"""

import json
import os
import shutil
import sys
import tempfile
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file

CLASS_BY_LEAF = {
    "qkv_proj": "QKVParallelLinear",
    "gate_up_proj": "MergedColumnParallelLinear",
    "o_proj": "RowParallelLinear",
    "down_proj": "RowParallelLinear",
    "gate": "ReplicatedLinear",
    "shared_expert_gate": "ReplicatedLinear",
    "lm_head": "ParallelLMHead",
    "matmul_qk": "Matmul",
    "matmul_av": "Matmul",
    "batch2block_matmul": "B2BMatmul",
    "block2batch_matmul": "B2BMatmul",
    "k_cache": "VLLMKVCache",
    "v_cache": "VLLMKVCache",
    "softmax": "Softmax",
    "fused_scaled_dot_product_attention": "ModuleFusedSDPA",
    "moe_op": "VllmMixtureOfExpertsOp",
}
# What INC's patched modules read from vLLM's.
VLLM_ATTRIBUTES = {
    **{"tp_size": 1, "tp_rank": 0, "reduce_results": True, "input_is_parallel": True},
    **{"gather_output": False, "skip_bias_add": False, "return_bias": True, "experts_min": 0, "experts_max": 0},
}


class HpuIsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("hpu") else value

        return function(*map(moved, args), **{key: moved(value) for key, value in (kwargs or {}).items()})


def pretend_to_be(target):
    habana = MagicMock(__spec__=ModuleSpec("habana_frameworks", None))
    for name in ("", ".torch", ".torch.core", ".torch.hpex", ".torch.hpex.kernels", ".torch.utils"):
        sys.modules[f"habana_frameworks{name}"] = habana
    sys.modules["habana_frameworks.torch.utils.experimental"] = experimental = habana.torch.utils.experimental
    experimental._get_device_type.return_value = getattr(experimental.synDeviceType, f"synDevice{target.title()}")
    torch.hpu = MagicMock(**{"is_available.return_value": True, "current_device.return_value": 0})
    limit = {"gaudi2": 240, "gaudi3": 448}[target]

    def cast(values, inverse_scale, _stochastic, _with_amax, dtype):
        scaled = values if inverse_scale is None else values * inverse_scale
        return scaled.clamp(-limit, limit).to(dtype), None

    cast.scalar = cast
    torch.ops.hpu = MagicMock(cast_to_fp8_v2=cast)

    from neural_compressor.torch.algorithms.fp8_quant._core.scale_methods import scales_method

    def times_reciprocal(maxabs, fullscale, backoff=1):
        return maxabs * torch.tensor(1 / (fullscale * backoff), dtype=maxabs.dtype)

    scales_method.calc_scale_from_maxabs = times_reciprocal


def stand_in(name, weight):
    leaf = name.rpartition(".")[2]
    class_name = "MoeMatmul" if leaf.isdigit() else CLASS_BY_LEAF[leaf]
    module = type(class_name, (torch.nn.Module,), {})()
    if weight.numel():
        module.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    if class_name.endswith(("Linear", "LMHead")):
        module.bias = None
    vars(module).update(VLLM_ATTRIBUTES, quant_method=MagicMock(), collective_func=None, fetch_from_cache=None)
    return module


def build_model(weights):
    model = torch.nn.Module()
    for name in sorted(weights, key=lambda name: name.count(".")):
        *path, leaf = name.split(".")
        parent = model
        for part in path:
            if part not in parent._modules:
                parent.add_module(part, torch.nn.ModuleList() if part.endswith("_list") else torch.nn.Module())
            parent = parent._modules[part]
        parent.add_module(leaf, stand_in(name, weights[name]))
    for module in model.modules():
        if hasattr(module, "w13_list"):
            module.num_experts = len(module.w13_list)
    return model


def plain(scales):
    if isinstance(scales, dict):
        return {axis: plain(scale) for axis, scale in scales.items()}
    if isinstance(scales, list | tuple):
        return [plain(scale) for scale in scales]
    return scales.float().tolist() if isinstance(scales, torch.Tensor) else scales


def convert(config_path, weights_path, rank, world_size, with_scale_file):
    """The scales of each patched module, and the modules that were left without measurements."""
    from neural_compressor.torch.algorithms.fp8_quant.prepare_quant import prepare_model
    from neural_compressor.torch.quantization import FP8Config, convert

    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), VLLM_DYNAMIC_KV_QUANT="1")
    torch.distributed.get_world_size = lambda: world_size
    prepare_model._local_rank_initialized = prepare_model._world_size_initialized = False
    config = json.loads(Path(config_path).read_text())
    prefix = Path(config["dump_stats_path"])
    scratch = Path(tempfile.mkdtemp(dir=".")).resolve()
    stem = f"{prefix.name}_hooks_maxabs_{rank}_{world_size}"
    for path in prefix.parent.glob(f"*_{rank}_{world_size}.npz" if with_scale_file else f"{stem}.npz"):
        shutil.copy(path, scratch)
    (scratch / "config.json").write_text(json.dumps(config | {"dump_stats_path": str(scratch / prefix.name)}))

    model = convert(build_model(load_file(weights_path)), FP8Config.from_json_file(str(scratch / "config.json")))
    scales, unmeasured = {}, []
    for name, module in model.named_modules():
        if type(module).__name__ == "PatchedUnmeasuredModule":
            unmeasured.append(name)
        elif extra := vars(module).get("_mod_extra_config"):
            scales[name] = plain([extra.scale.inputs, extra.scale.outputs, extra.scale.params.get("weight")])
    return scales, unmeasured


def run_job(*job):
    try:
        derived, unmeasured = convert(*job, with_scale_file=False)
        loaded, _ = convert(*job, with_scale_file=True)
    except Exception:
        return {"error": traceback.format_exc(limit=-7)}
    return {"derived": derived, "loaded": loaded, "unmeasured": unmeasured}


if __name__ == "__main__":
    request = json.load(sys.stdin)
    pretend_to_be(request["target"])
    with HpuIsCpu():
        Path(sys.argv[1]).write_text(json.dumps([run_job(*job) for job in request["jobs"]]))
