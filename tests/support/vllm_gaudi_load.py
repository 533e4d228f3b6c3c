"""Runs vllm-gaudi's own code for loading compressed-tensors on a bundle's tensors, and saves what a card would hold.

    python vllm_gaudi_load.py PLUGIN_FOLDER TARGET STORED.pt LOADED.pt

Intel's driver and vLLM are empty stand-ins, so this needs a process of its own. The plugin reads the environment.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch
from compressed_tensors.quantization import QuantizationStrategy

STAND_INS = ("habana_frameworks", "vllm", "vllm_gaudi.v1", "vllm_gaudi.ops.hpu_fused_moe")


class Base:
    """For each class of vLLM that the plugin extends."""

    def process_weights_after_loading(self, layer):
        pass


class StandIns(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in STAND_INS):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (Base,), {}) if name.startswith(("Compressed", "MPLinear")) else MagicMock()

        module.__getattr__ = attribute


def import_plugin(folder, target):
    sys.path.insert(0, folder)
    sys.meta_path.insert(0, StandIns())
    import habana_frameworks.torch.utils.experimental as driver

    driver.synDeviceType = MagicMock(synDeviceGaudi2="gaudi2", synDeviceGaudi3="gaudi3")
    driver._get_device_type = lambda: target
    import vllm.model_executor.custom_op as custom_op

    custom_op.CustomOp = MagicMock(register_oot=lambda name: lambda cls: cls)
    from vllm_gaudi.ops import hpu_compressed_tensors as plugin

    def parameter(data, weight_loader, **_):
        (made := torch.nn.Parameter(data, requires_grad=False)).weight_loader = weight_loader
        return made

    plugin.ModelWeightParameter = plugin.PerTensorScaleParameter = parameter
    plugin.convert_to_channelwise = lambda scale, widths: scale
    return plugin


def load_linear(plugin, stored, name):
    (rows, depth), layer = stored[f"{name}.weight"].shape, torch.nn.Module()
    layer.scheme = plugin.HPUCompressedTensorsW8A8Fp8(QuantizationStrategy.TENSOR, True, None)
    layer.scheme.create_weights(layer, depth, [rows], depth, rows, torch.bfloat16, weight_loader=torch.Tensor.copy_)
    for part, parameter in layer.named_parameters():
        parameter.weight_loader(parameter, stored[f"{name}.{part}"])
    layer.scheme.process_weights_after_loading(layer)
    loaded = {"weight": layer.weight.T, "weight_scale": layer.weight_scale, "input_scale": layer.input_scale}
    return {f"{name}.{part}": tensor for part, tensor in loaded.items()}


def load_cache(plugin, stored, name):
    layer = MagicMock(**{f"_{x}_scale": stored[f"{name}.{x}_scale"] for x in "qkv"})
    layer.impl.unchecked = None
    plugin.HPUCompressedTensorsKVCacheMethod().process_weights_after_loading(layer, ["unchecked"])
    attention = layer.impl.fused_scaled_dot_product_attention
    return {f"{name}.{x}_scale": getattr(attention, f"d_scale_{x}") for x in "qkv"}


if __name__ == "__main__":
    plugin, stored, loaded = import_plugin(*sys.argv[1:3]), torch.load(sys.argv[3]), {}
    for name, _, part in (key.rpartition(".") for key in stored):
        if load := {"weight_scale": load_linear, "k_scale": load_cache}.get(part):
            loaded |= load(plugin, stored, name)
    torch.save({name: tensor.detach().float().view(stored[name].shape) for name, tensor in loaded.items()}, sys.argv[4])
