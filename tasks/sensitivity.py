"""Stage `sensitivity`: rank the layers by the damage that rounding does, and keep the worst in BF16 within a budget."""

import logging
from dataclasses import replace
from pathlib import Path

from kiln.core.bundle.ranges import Ranges
from kiln.core.data.samples import Samples
from kiln.core.disk.cache import CONTENTS, input_key
from kiln.core.errors import InputError
from kiln.core.host.card_locks import hold_device
from kiln.core.inc.module_names import vllm_names
from kiln.core.inc.selection import block_names_with
from kiln.core.models.pinned import Model
from kiln.core.planning.quantization import QuantPlan
from kiln.core.quantization.scales import compute_scales
from kiln.core.quantization.sensitivity.estimate import measure_sensitivity
from kiln.core.quantization.sensitivity.ranking import (
    Kept,
    Sensitivity,
    choose_kept,
    load_sensitivity,
    plot_sensitivity,
)
from kiln.tasks.runtime.run import Run, stage

log = logging.getLogger(__name__)


@stage("sensitivity")
def rank_groups(run: Run, plan: QuantPlan, model: Model, samples: Samples, ranges: Ranges) -> Sensitivity:
    labels = vllm_names(plan.architecture)

    def build(folder: Path) -> None:
        scales = compute_scales(model.checkpoint, plan.scheme, ranges.activations, run.progress)
        with hold_device(plan.device):
            found = measure_sensitivity(
                model.checkpoint, plan.scheme, scales, samples.sequences, plan.device, folder, run.progress
            )
        found.save(folder, labels)
        plot_sensitivity(found, folder / "sensitivity.png")

    key = input_key(
        "sensitivity",
        input_key("scales", model.values_key),
        ranges.key,
        samples.fingerprint(),
        plan.scheme.as_json(),
        plan.device,
    )
    entry = run.entry("sensitivity", key)
    run.cached = entry.ensure(build)
    for path in (path for path in entry.folder.iterdir() if path.name != CONTENTS):
        run.tracker.artifact(path, "sensitivity")
    return load_sensitivity(entry.folder)


def spare_sensitive_layers(run: Run, plan: QuantPlan, model: Model, samples: Samples, ranges: Ranges) -> QuantPlan:
    """Rank the groups, and return the plan without those that stay in BF16."""
    config, labels = plan.config, vllm_names(plan.architecture)
    sensitivity = rank_groups(run, plan, model, samples, ranges)
    kept = choose_kept(sensitivity, config.keep_share, config.max_kl)
    run.tracker.metrics(
        {"sensitivity/kl": sensitivity.total_kl, "sensitivity/kl_left": kept.kl, "sensitivity/kept_share": kept.share}
    )
    log.info(
        "Rounding does the most damage in %s.", ", ".join(labels[group.module] for group in sensitivity.groups[:3])
    )
    if config.max_kl and kept.kl > config.max_kl:
        raise InputError(
            f"With at most {config.keep_share:.0%} of the weights in BF16 the estimated KL is {kept.kl:.3g}, above the "
            f"limit of {config.max_kl:g}. Raise --max-kl to {1.01 * kept.kl:.3g}, or allow a larger --keep-share."
        )
    return _keeping(run, plan, kept, labels) if kept.modules or kept.kv_cache else plan


def _keeping(run: Run, plan: QuantPlan, kept: Kept, labels: dict[str, str]) -> QuantPlan:
    changes = {
        "block_names": block_names_with(kept.modules, plan.scheme, plan.architecture),
        "kv_cache": "bf16" if kept.kv_cache else plan.scheme.kv_cache,
    }
    scheme = plan.kind.scheme(plan.config.model_copy(update=changes), plan.scheme.target, plan.architecture)
    plan.kind.check_loads(scheme, plan.architecture, plan.layout)
    cache = ", and the KV cache," if kept.kv_cache else ""
    log.info("%d groups (%s of the weights)%s stay in BF16.", len(kept.modules), f"{kept.share:.1%}", cache)
    nodes = [labels[name] for name in kept.modules]
    run.tracker.json("sensitivity/kept.json", {"nodes": nodes, "kv_cache": kept.kv_cache})
    run.tracker.tags({"kiln.kv_cache": scheme.kv_cache})
    return replace(plan, scheme=scheme)
