"""Stage `sensitivity`: rank the layers by the damage that FP8 does, and keep the worst in BF16 within a budget."""

import logging
from dataclasses import replace
from pathlib import Path

from kiln.core.disk.cache import CONTENTS, input_key
from kiln.core.errors import InputError
from kiln.core.host.card_locks import hold_device
from kiln.core.quantization.scales import compute_scales
from kiln.core.quantization.scheme import check_bundle_loads, settle_scheme
from kiln.core.quantization.sensitivity.estimate import measure_sensitivity
from kiln.core.quantization.sensitivity.ranking import Kept, choose_kept, load_sensitivity, plot_sensitivity
from kiln.tasks.checkpoint import Model
from kiln.tasks.dataset import Datasets
from kiln.tasks.plan import Plan
from kiln.tasks.reporting.ranges import Ranges
from kiln.tasks.runtime.run import current_run
from kiln.tasks.runtime.stage import stage

log = logging.getLogger(__name__)


@stage("sensitivity")
def spare_sensitive_layers(plan: Plan, model: Model, datasets: Datasets, ranges: Ranges) -> Plan:
    """Returns the plan without the groups that stay in BF16."""
    run, wish, samples = current_run(), plan.recipe.quantization, datasets.calibration
    assert samples, "a plan that ranks layers has calibration data"

    def build(folder: Path) -> None:
        scales = compute_scales(model.checkpoint, plan.scheme, ranges.whole, run.progress)
        with hold_device(plan.device):
            found = measure_sensitivity(
                model.checkpoint, plan.scheme, scales, samples.tokens, plan.device, folder, run.progress
            )
        found.save(folder)
        plot_sensitivity(found, folder / "sensitivity.png")

    key = input_key(model.weights_key, ranges.key, samples.fingerprint(), plan.scheme.as_json(), plan.device)
    entry = run.entry("sensitivity", key)
    run.cached = entry.ensure(build)
    for path in (path for path in entry.folder.iterdir() if path.name != CONTENTS):
        run.tracker.artifact(path, "sensitivity")
    sensitivity = load_sensitivity(entry.folder)
    kept = choose_kept(sensitivity, wish.keep_share, wish.max_kl)
    run.tracker.metrics(
        {"sensitivity/kl": sensitivity.total_kl, "sensitivity/kl_left": kept.kl, "sensitivity/kept_share": kept.share}
    )
    log.info("FP8 does the most damage in %s.", ", ".join(group.node for group in sensitivity.groups[:3]))
    if wish.max_kl and kept.kl > wish.max_kl:
        raise InputError(
            f"With at most {wish.keep_share:.0%} of the weights in BF16 the estimated KL is {kept.kl:.3g}, above the "
            f"limit of {wish.max_kl:g}. Raise --max-kl to {1.01 * kept.kl:.3g}, or allow a larger --keep-share."
        )
    return _keeping(plan, kept) if kept.nodes or kept.kv_cache else plan


def _keeping(plan: Plan, kept: Kept) -> Plan:
    changes = {
        "block_names": (*plan.scheme.modules.block_names, *kept.block_names),
        "kv_cache": "bf16" if kept.kv_cache else plan.scheme.kv_cache,
    }
    scheme = settle_scheme(plan.recipe.quantization.model_copy(update=changes), plan.scheme.target, plan.architecture)
    check_bundle_loads(scheme, plan.architecture)
    cache = ", and the KV cache," * kept.kv_cache
    log.info("%d groups (%s of the weights)%s stay in BF16.", len(kept.nodes), f"{kept.share:.1%}", cache)
    tracker = current_run().tracker
    tracker.client.log_dict(tracker.run_id, {"nodes": kept.nodes, "kv_cache": kept.kv_cache}, "sensitivity/kept.json")
    tracker.tags({"kiln.kv_cache": scheme.kv_cache})
    return replace(plan, scheme=scheme)
