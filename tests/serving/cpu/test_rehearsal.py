"""The plugin rounds where a Gaudi does, with the bundle's scales and the target's range.

Two FP8 implementations differ by flipped roundings almost as much as FP8 differs from BF16. So these bundles get
scales that clip: a scale in the wrong place, or the wrong range, then stands far above that noise.
"""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, silu

from kiln.serving.cpu.settings import TARGET_VARIABLE

pytestmark = pytest.mark.slow


class Simulation:
    """A Llama or Qwen3 MoE in transformers, with its linear layers rounded as vllm-gaudi rounds this bundle's."""

    def __init__(self, model, bundle, limit):
        self.model, self.limit = model, limit
        self.tensors = {name: t for file in bundle.glob("*.safetensors") for name, t in load_file(file).items()}
        for name, module in model.named_modules():
            if f"{name}.weight_scale" in self.tensors:
                module.forward = lambda x, name=name: self.product(x, name)
            elif name.endswith(".experts"):
                module.forward = lambda *inputs, name=name: self.experts(name, *inputs)

    def rounded(self, x, scale):
        if scale is None:
            scale = x.abs().amax(dim=-1, keepdim=True) / self.limit
        return (x / scale).clamp(-self.limit, self.limit).to(torch.float8_e4m3fn).float() * scale

    def input_scale(self, name):
        """Fused projections share the largest of theirs, and so do the gates and ups of all experts."""
        fused = [ends for ends in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")) if name.endswith(ends)]
        layer = ".".join(name.split(".")[:3]) + "."
        ends = tuple(f"{end}.input_scale" for end in (fused[0] if fused else [name]))
        return max((t for key, t in self.tensors.items() if key.startswith(layer) and key.endswith(ends)), default=None)

    def product(self, x, name):
        weight = self.tensors[f"{name}.weight"].float() * self.tensors[f"{name}.weight_scale"]
        return linear(self.rounded(x, self.input_scale(name)), weight)

    def experts(self, name, x, ids, shares):
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            gate, up = (self.product(x, f"{name}.{expert}.{part}_proj") for part in ("gate", "up"))
            share = (shares * (ids == expert)).sum(dim=1, keepdim=True)
            out += share * self.product(silu(gate) * up, f"{name}.{expert}.down_proj")
        return out


@pytest.mark.parametrize(
    ("family", "target", "limit", "other_limit"),
    [("llama", "gaudi2", 240, 448), ("llama", "gaudi3", 448, 240), ("qwen3_moe", "gaudi2", 240, 448)],
)
def test_inputs_saturate_as_on_the_target(serve, models, tmp_path, family, target, limit, other_limit):
    def clipping(name, tensor):
        same_for_gate_and_up = random.Random(name.replace("gate_proj", "up_proj"))  # vLLM keeps one per expert
        return tensor.fill_(same_for_gate_and_up.uniform(0.1, 0.8) / limit) if name.endswith("input_scale") else tensor

    bundle = shutil.copytree(models.bundle(family, kv_cache="bf16"), tmp_path / "bundle")
    models.edit(bundle, clipping)
    served = serve(bundle, env={TARGET_VARIABLE: target})
    assert served.error_against(Simulation(models.reference(family), bundle, limit).model) < 0.06
    assert served.error_against(Simulation(models.reference(family), bundle, other_limit).model) > 0.2


def test_row_scales_with_per_token_inputs_and_a_bf16_cache(serve, models):
    bundle = models.bundle("qwen3_moe", scale_method="maxabs_pcs_pow2")
    served = serve(bundle)
    assert "kv_cache=fp8" not in served.log
    simulated = served.error_against(Simulation(models.reference("qwen3_moe"), bundle, 240).model)
    assert simulated < min(0.06, served.error_against(models.reference("qwen3_moe")))


@pytest.mark.parametrize("scale", ["down_proj.input_scale", "self_attn.k_scale"])
def test_a_missing_scale_is_an_error_and_not_a_silent_one(serve, models, tmp_path, scale):
    bundle = shutil.copytree(models.bundle("llama"), tmp_path / "bundle")
    models.edit(bundle, lambda name, tensor: None if name.endswith(scale) else tensor)
    with pytest.raises(RuntimeError, match=f"{scale.partition('.')[2]} is missing from the checkpoint"):
        serve(bundle)
