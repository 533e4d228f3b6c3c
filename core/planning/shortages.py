"""Refuse a run that cannot fit this host, before it does any work."""

import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

from kiln.core.bundle.estimate import describe_layouts
from kiln.core.disk.home import Home
from kiln.core.errors import InputError
from kiln.core.host.memory import host_memory
from kiln.core.planning.plan import Plan
from kiln.core.progress import gigabytes

log = logging.getLogger(__name__)

ON_WORKERS = ("measure", "tune")
CURES = {
    "measure": "Lower --max-tokens",
    "sensitivity": "Leave out --sensitivity, --keep-share and --max-kl",
    "search": "Take --preset tuned or intel, which make one bundle",
    "tune": "Take --preset intel, which does not tune",
    "benchmark": "Take --backend simulated without cases or tasks, lower --max-model-len, stop with --until prepare",
    "benchmark on simulated": "Lower --max-model-len",
}
HALVED_BY_BF16 = ("measure", "benchmark on simulated")
REUSED = ("journal", "tune", "dequantized", "simulation")  # the large entries of the cache


def check_memory(plan: Plan) -> None:
    has = host_memory()
    for stage, cost in plan.forecast.items():
        if cost.memory_bytes > has and not (plan.quant.workers > 1 and stage in ON_WORKERS):
            cure = CURES.get(key := f"{stage} on {plan.backend}") or CURES.get(key := stage)
            if key in HALVED_BY_BF16 and plan.quant.device == "cpu" and not plan.quant.bf16:
                cure = f"{cure}, set measure.precision to bf16"
            needs = f"The stage {stage} needs up to {gigabytes(cost.memory_bytes)} of memory"
            _refuse(
                plan,
                f"{needs}, and this host has {gigabytes(has)}. {f'{cure}, or use' if cure else 'Use'} a larger host.",
            )


def check_disk(plan: Plan, home: Home) -> None:
    """What earlier runs have left may be this run's own work, so a run is refused only if even that would not do."""
    total = sum(cost.disk_bytes for cost in plan.forecast.values())
    kept = [*(home.cache / kind for kind in REUSED), *home.bundles.glob(f"*{plan.name}-*")]
    needs = [(home.root, total, kept)]
    if plan.output and "prepare" in plan.forecast:
        outside, bundle = list(plan.output.parent.glob(f"*{plan.output.name}*")), plan.estimate.bundle_bytes
        needs = [(home.root, total, kept + outside)]
        if _existing(plan.output).stat().st_dev != _existing(home.root).stat().st_dev:
            needs = [(home.root, total - bundle, kept), (plan.output, bundle, outside)]
    for folder, needed, reusable in needs:
        if needed > (free := shutil.disk_usage(_existing(folder)).free):
            problem = f"{folder} needs about {gigabytes(needed)}, and {gigabytes(free)} are free there."
            if needed > free + _bytes_in(reusable):
                _refuse(plan, f"{problem} Make room, as with `kiln prune`, or move KILN_HOME or --output.")
            else:
                log.warning("%s That is enough only if this run reuses earlier work.", problem)


def warn_of_cards(plan: Plan) -> None:
    if not ((estimate := plan.estimate).fits or plan.recipe.quantization.cards):
        serving = plan.recipe.serving
        cards = f"{serving.tp * serving.pp} {plan.quant.scheme.device.label} card(s)"
        log.warning(
            "With %s, the model does not fit on %s. These fit: %s.",
            estimate.demand.described,
            cards,
            describe_layouts(estimate),
        )


def _refuse(plan: Plan, message: str) -> None:
    """A plan alone is still shown, since it may be meant for another host."""
    if plan.recipe.until != "plan":
        raise InputError(message)
    log.warning("%s", message)


def _existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def _bytes_in(folders: Iterable[Path]) -> int:
    files = (path.stat() for folder in folders for path in folder.rglob("*.safetensors"))
    return sum({file.st_ino: file.st_size for file in files}.values())
