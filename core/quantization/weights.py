"""Write a checkpoint's weights in FP8, one matrix at a time."""

import shutil
from pathlib import Path

from kiln.core.checkpoint.architecture import HEAD
from kiln.core.checkpoint.checkpoint import Checkpoint, expert_tensors
from kiln.core.checkpoint.shard_writer import ShardWriter
from kiln.core.files import write_json
from kiln.core.progress import Progress, no_progress
from kiln.core.quantization.checkpoint_config import bundle_config
from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme
from kiln.kernels.fp8 import to_fp8


def write_checkpoint(
    checkpoint: Checkpoint, scheme: Scheme, scales: Scales, folder: Path, progress: Progress = no_progress
) -> None:
    """Everything that vLLM loads. A tensor that is not converted is copied as it is, known to the model or not."""
    architecture = checkpoint.architecture
    groups = fused_groups(checkpoint, scheme)
    replaced = {f"{member}.weight" for group in groups for member in group.members}
    replaced |= {name for experts in scheme.experts(architecture) for name in expert_tensors(experts)}
    if architecture.tied:
        replaced.add(f"{HEAD}.weight")
    copied = sorted(checkpoint.tensors.info.keys() - replaced - scales.tensors.keys())

    writer = ShardWriter(folder)
    unwritten = dict(scales.tensors)
    total = len(groups) + len(copied)
    for done, group in enumerate(groups):
        progress(done, total, "tensors")
        for member, weight in zip(group.members, group.read().split(list(group.rows)), strict=True):
            # Beside their weight, for loaders that take one shard at a time.
            tensors = {name: unwritten.pop(name) for name in _scale_names(member) if name in unwritten}
            tensors[f"{member}.weight"] = to_fp8(weight, tensors[f"{member}.weight_scale"], scheme.device.fp8_max)
            writer.add(tensors)
    writer.add(unwritten)
    for done, name in enumerate(copied, len(groups)):
        progress(done, total, "tensors")
        writer.add({name: checkpoint.tensors.read(name)})
    writer.finish()

    write_json(folder / "config.json", bundle_config(architecture, scheme))
    for name in checkpoint.companions:
        shutil.copyfile(checkpoint.folder / name, folder / name)


def _scale_names(member: str) -> tuple[str, str]:
    return f"{member}.weight_scale", f"{member}.input_scale"
