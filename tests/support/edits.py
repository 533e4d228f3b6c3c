"""Change the files of a checkpoint or a bundle in place."""

import json
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file

from kiln.core.bundle.manifest import read_manifest
from kiln.core.disk.files import file_sha256


def all_tensors(folder):
    return {name: tensor.clone() for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@contextmanager
def editing_tensors(folder):
    tensors = all_tensors(folder)
    yield tensors
    for stale in [*folder.glob("*.safetensors"), *folder.glob("*.index.json")]:
        stale.unlink()
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


@contextmanager
def editing_json(path):
    document = json.loads(path.read_text())
    yield document
    path.write_text(json.dumps(document))


def reseal(bundle):
    """Make the manifest's hashes match the files again, as if Kiln had written them so."""
    manifest = read_manifest(bundle)
    manifest.model_copy(update={"files": {name: file_sha256(bundle / name) for name in manifest.files}}).write(bundle)


def put_experts_in_mxfp4(source):
    """Give a gpt-oss random experts in the form in which it is published. Returns their codes and scales by name."""
    packed = {}
    with editing_tensors(source) as tensors:
        for name in [name for name in tensors if name.endswith("_proj") and ".experts." in name]:
            experts, inputs, outputs = tensors.pop(name).shape
            scales = tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32)).byte()
            codes = tensors[f"{name}_blocks"] = torch.randint(256, (*scales.shape, 16)).byte()
            packed[name] = codes, scales
    with editing_json(source / "config.json") as config:
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    return packed
