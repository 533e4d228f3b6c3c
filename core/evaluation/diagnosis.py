"""Why a candidate did not pass: what the pattern of its figures says, and what its files show."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.bundle.manifest import Manifest
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.evaluation.chat_api import STOP_TOKEN, TEMPLATE
from kiln.core.evaluation.checks import Decision
from kiln.core.evaluation.findings import EARLIER, Findings
from kiln.core.evaluation.gate import DECODING_KL_RATIO, OPENINGS, limit_of
from kiln.core.evaluation.generation_defaults import DEFAULTS
from kiln.core.inc.module_names import attention_node, cache_nodes, experts_node, linear_node, vllm_names
from kiln.core.inc.nodes import FUSED_ATTENTION
from kiln.core.inc.recordings import read_recording
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS
from kiln.core.recipe import MAX_SAMPLES, Gate

# Tuning often shrinks an input's few largest channels and lowers its scale by an aligned step, so only more counts.
CLIPPING = {"input": 17.0, "cache": 2.0}
WASTED_RANGE = 1000.0
SAMPLED_ROWS = 16
# Rounding, and smoothing, keep nearly every sign. Another matrix keeps half.
SAME_SIGNS = 0.8
NAMED = 3
CHAT_CAUSES = {
    TEMPLATE: "The chat template is broken. Copy the original's chat_template.jinja or tokenizer_config.json.",
    STOP_TOKEN: "A stop token is lost or changed. Copy the original's generation and tokenizer configs.",
    DEFAULTS: "The generation defaults have changed. Copy the original's generation_config.json.",
}
SPARE = 1.25  # a figure moves as samples are added


@dataclass(frozen=True)
class ScaleFault:
    kind: str  # input or cache
    module: str
    factor: float  # by which it is off
    is_below_due: bool  # smaller than the bundle's own method makes of the measurements
    text: str


def read_symptoms(findings: Findings, decision: Decision, limits: Gate) -> list[str]:
    failed = {check.subject for check in decision.checks if check.verdict == "fail"}
    part_limit = limit_of("max_kl_by_length", limits)
    causes = [*dict.fromkeys(CHAT_CAUSES[gap.name] for gap in decision.gaps if gap.name in CHAT_CAUSES)]
    for comparison in findings.comparisons.values():
        sound = [band.kl.value <= part_limit for band in comparison.bands]
        if "length" in failed and sound and sound[0] and not sound[-1]:
            first = comparison.bands[sound.index(False)].shortest
            behind = findings.shared_prompt
            replies = f" Replies are hit, since they follow a shared prompt of {behind:,} tokens." * (
                behind >= first // 2
            )
            causes.append(
                f"The server degrades only on long prompts: it is sound below {first:,} tokens of context.{replies} "
                "Look at positions, attention and the KV cache, and at calibration samples that are too short."
            )
            break
    wrong = [check for check in decision.checks if check.verdict == "fail" and check.subject != "speed"]
    if wrong and all(check.subject == "decoding" or check.name.endswith(DECODING_KL_RATIO) for check in wrong):
        causes.append("Prompts score well and decoding does not. Look at the KV cache, and the decoding kernels.")
    if failed - {"speed"} == {"load"}:
        causes.append(
            "The server is wrong only under load: it answers well one request at a time. Look at how the engine "
            "batches, and at an FP8 KV cache on Gaudi 2 before vllm-gaudi 0.33."
        )
    failures = [check.name for check in wrong]
    if failures and all(name.startswith(OPENINGS[EARLIER]) for name in failures):
        causes.append(
            "The original has changed as the candidate has, so the cause is the new engine or its settings. "
            "If that is meant, set gate.hold_to_earlier_engine to false for one run."
        )
    if "speed" in failed:
        ours, theirs = findings.speeds["candidate"].software, findings.speeds["champion"].software
        change = f" The engine changed from {theirs} to {ours}." if ours != theirs else ""
        worst = max(found.value for found in findings.slowdowns.values())
        causes.append(f"The server is slower: it takes {worst - 1:.0%} longer than the champion's.{change}")
    if (cases := findings.cases) and "cases" in failed and "original" in cases.marks and not cases.lost("original"):
        causes.append("The original gets the same cases wrong, so the cause is the model, and not its rounding.")
    if decision.verdict == "inconclusive":
        unsure = {check.subject for check in decision.checks if not check.passed}
        if "speed" in unsure:
            causes.append("Timing was too noisy. Use a quiet machine, or raise benchmark.repeats.")
        if "task" in unsure:
            causes.append("A task has too few problems to show its drop. Raise --task-limit, or add problems.")
        if needed := samples_to_settle(findings, decision):
            more = "" if findings.has_spare_rows else ", and held-out text with that many rows (--eval-data)"
            causes.append(
                f"A figure lies too near its limit. About {needed - findings.samples:,} more samples than these "
                f"{findings.samples:,} would settle it: give --max-eval-samples {needed}{more}."
            )
        elif decision.unsettled:
            causes.append("A figure lies on its limit, so more samples would hardly settle it.")
    return causes


def samples_to_settle(findings: Findings, decision: Decision) -> int | None:
    """The held-out rows in all that should settle every check. None if none is open, or no budget is large enough."""
    if not (decision.unsettled and findings.samples):
        return None
    # Without an interval there is nothing to go by.
    growths = (check.growth_needed if check.has_interval else 4 for check in decision.unsettled)
    needed = math.ceil(findings.samples * SPARE * max(1, *growths))
    return needed if needed <= MAX_SAMPLES else None


def inspect_bundle(
    bundle: Path, manifest: Manifest, source: Checkpoint, faults: list[ScaleFault] | None = None
) -> list[str]:
    """Find faults by comparing a bundle with its source and its measurements, which its hashes cannot do.

    `faults` are those of `suspect_scales` that were confirmed; without it, all are taken to be.
    """
    stored = Checkpoint(bundle).tensors
    faults = suspect_scales(bundle, manifest, source) if faults is None else faults
    worst_first = sorted(faults, key=lambda fault: -fault.factor)
    groups = [[fault.text for fault in worst_first if fault.kind == kind] for kind in CLIPPING]
    groups.append(list(_weight_faults(stored, source)))
    return [
        " ".join(texts[:NAMED]) + (f" So do {len(texts) - NAMED} more." if len(texts) > NAMED else "")
        for texts in groups
        if texts
    ]


def _largest_inputs(bundle: Path) -> dict[str, float]:
    """Each node's largest input over all ranks. Empty for a bundle that was made without calibration."""
    largest: dict[str, float] = {}
    for nodes in read_recording(bundle / "inc").ranks if (bundle / "inc").is_dir() else ():
        largest |= {name: max(node.inputs[0], largest.get(name, 0)) for name, node in nodes.items() if node.inputs}
    return largest


def suspect_scales(bundle: Path, manifest: Manifest, source: Checkpoint) -> list[ScaleFault]:
    """The scales that do not fit the source's ranges. After smoothing, one may be sound though it looks too small."""
    if not manifest.scale_method:
        return []
    stored, inputs = TensorFiles(bundle), _largest_inputs(bundle)
    device, method, faults = DEVICES[manifest.target], SCALE_METHODS[manifest.scale_method], []
    labels = vllm_names(source.architecture)
    for kind, module, name, node in _activation_scales(source):
        label = f"input scale of {labels.get(module, module)}" if kind == "input" else f"KV cache scale {name}"
        if name not in stored.info or not (largest := inputs.get(node)):
            continue
        scale = float(stored.read(name).float().max())
        limit, due = scale * device.fp8_max, method.activation_scale(largest, device)
        measured = f"it holds values up to {limit:.3g}, and calibration saw {largest:.3g}"
        if largest > limit * CLIPPING[kind] or (largest > limit and due > scale * CLIPPING[kind]):
            size = f" is {due / scale:.0f} times too small and" if due > scale else ""
            faults.append(
                ScaleFault(kind, module, largest / limit, due > scale, f"The {label}{size} clips: {measured}.")
            )
        elif scale > due * WASTED_RANGE:
            text = f"The {label} is {scale / due:.0f} times too large: {measured}."
            faults.append(ScaleFault(kind, module, scale / due, False, text))
    return faults


def _activation_scales(source: Checkpoint) -> Iterator[tuple[str, str, str, str]]:
    """The kind, the module, the tensor in the bundle, and the measured node."""
    for layer in source.architecture.layers:
        for linear in layer.linears:
            yield "input", linear.name, f"{linear.members[0]}.input_scale", linear_node(layer, linear)
        if experts := layer.experts:
            yield "input", f"{experts.name}.gate_up", f"{experts.members(0)[0]}.input_scale", experts_node(experts)
    for layer in source.architecture.attention_layers:
        nodes = (f"{attention_node(layer)}.{FUSED_ATTENTION}", *cache_nodes(layer))
        for part, node in zip("qk" if layer.latent else "qkv", nodes, strict=False):  # a latent cache has one scale
            yield "cache", f"{layer.attention}.{part}", f"{layer.attention}.{part}_scale", node


def _weight_faults(stored: TensorFiles, source: Checkpoint) -> Iterator[str]:
    shapes = {name: info.shape for name, info in source.tensors.info.items() if len(info.shape) == 2}
    wrong = [
        name
        for name, shape in shapes.items()
        if name in stored.info and stored.info[name].shape == shape and not _same_signs(stored, name, source, name)
    ]
    for name in wrong:
        matches = (
            other for other in wrong if shapes[other] == shapes[name] and _same_signs(stored, name, source, other)
        )
        if match := next(matches, None):
            yield f"Weights are swapped: {name} holds the source's {match}."
        else:
            yield f"The weights of {name} are not the source's."


def _same_signs(stored: TensorFiles, name: str, source: Checkpoint, source_name: str) -> bool:
    ours: Tensor = stored.read_rows(name, 0, SAMPLED_ROWS).float()
    theirs = source.tensors.read_rows(source_name, 0, SAMPLED_ROWS).float()
    large = theirs.abs() >= theirs.abs().median()  # tuning may move a small weight across zero
    signs = (torch.sign(ours) * torch.sign(theirs))[large]
    return bool((signs >= 0).float().mean() >= SAME_SIGNS and (signs.any() or not theirs.any()))
