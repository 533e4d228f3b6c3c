"""Stage `sensitivity`: rank the layers by the damage that FP8 does, and keep the worst in BF16 within a budget."""

import logging
from dataclasses import replace
from pathlib import Path

from kiln.core.data.samples import Samples
from kiln.core.disk.cache import CONTENTS, input_key
from kiln.core.errors import InputError
from kiln.core.host.card_locks import hold_device
from kiln.core.models.pinned import Model
from kiln.core.planning.quantization import QuantPlan
from kiln.core.quantization.scales import compute_scales
from kiln.core.quantization.sensitivity.estimate import measure_sensitivity
from kiln.core.quantization.sensitivity.ranking import Kept, choose_kept, load_sensitivity, plot_sensitivity
from kiln.tasks.reporting.ranges import Ranges
from kiln.tasks.runtime.run import Run, stage

log = logging.getLogger(__name__)


@stage("sensitivity")
def spare_sensitive_layers(run: Run, plan: QuantPlan, model: Model, samples: Samples, ranges: Ranges) -> QuantPlan:
    """Returns the plan without the groups that stay in BF16."""
    config = plan.config

    def build(folder: Path) -> None:
        scales = compute_scales(model.checkpoint, plan.scheme, ranges.whole, run.progress)
        with hold_device(plan.device):
            found = measure_sensitivity(
                model.checkpoint, plan.scheme, scales, samples.tokens, plan.device, folder, run.progress
            )
        found.save(folder)
        plot_sensitivity(found, folder / "sensitivity.png")

    key = input_key(
        "sensitivity", model.weights_key, ranges.key, samples.fingerprint(), plan.scheme.as_json(), plan.device
    )
    entry = run.entry("sensitivity", key)
    run.cached = entry.ensure(build)
    for path in (path for path in entry.folder.iterdir() if path.name != CONTENTS):
        run.tracker.artifact(path, "sensitivity")
    sensitivity = load_sensitivity(entry.folder)
    kept = choose_kept(sensitivity, config.keep_share, config.max_kl)
    run.tracker.metrics(
        {"sensitivity/kl": sensitivity.total_kl, "sensitivity/kl_left": kept.kl, "sensitivity/kept_share": kept.share}
    )
    log.info("FP8 does the most damage in %s.", ", ".join(group.node for group in sensitivity.groups[:3]))
    if config.max_kl and kept.kl > config.max_kl:
        raise InputError(
            f"With at most {config.keep_share:.0%} of the weights in BF16 the estimated KL is {kept.kl:.3g}, above the "
            f"limit of {config.max_kl:g}. Raise --max-kl to {1.01 * kept.kl:.3g}, or allow a larger --keep-share."
        )
    return _keeping(run, plan, kept) if kept.nodes or kept.kv_cache else plan


def _keeping(run: Run, plan: QuantPlan, kept: Kept) -> QuantPlan:
    changes = {
        "block_names": (*plan.scheme.modules.block_names, *kept.block_names),
        "kv_cache": "bf16" if kept.kv_cache else plan.scheme.kv_cache,
    }
    scheme = plan.kind.scheme(plan.config.model_copy(update=changes), plan.scheme.target, plan.architecture)
    plan.kind.check_loads(scheme, plan.architecture, plan.layout)
    cache = ", and the KV cache," * kept.kv_cache
    log.info("%d groups (%s of the weights)%s stay in BF16.", len(kept.nodes), f"{kept.share:.1%}", cache)
    tracker = run.tracker
    tracker.json("sensitivity/kept.json", {"nodes": kept.nodes, "kv_cache": kept.kv_cache})
    tracker.tags({"kiln.kv_cache": scheme.kv_cache})
    return replace(plan, scheme=scheme)
