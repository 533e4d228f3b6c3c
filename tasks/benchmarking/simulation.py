"""The benchmark on a backend that starts no server."""

from dataclasses import dataclass
from pathlib import Path

from kiln.core.bundle.manifest import Bundle
from kiln.core.choices import KvCache
from kiln.core.evaluation.datasets import Datasets
from kiln.core.evaluation.driver import CHAMPION_QUALITY
from kiln.core.evaluation.findings import FIXED, FRESH
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.generation_defaults import template_faults
from kiln.core.evaluation.pictured import NOT_JUDGED
from kiln.core.evaluation.questions import Questions
from kiln.core.host.card_locks import hold_device
from kiln.core.models.pinned import Model
from kiln.core.simulation.benchmark import run_simulation
from kiln.serving.plan import ServePlan
from kiln.tasks.benchmarking.figures import Figures
from kiln.tasks.benchmarking.simulator import as_simulated, open_simulator
from kiln.tasks.benchmarking.succession import succession_gaps
from kiln.tasks.registry.champion import Champion
from kiln.tasks.runtime.run import Run


@dataclass(frozen=True)
class SimulatedOriginal:
    plan: ServePlan
    model: Model

    @property
    def folder(self) -> Path:
        return self.model.checkpoint.folder


def simulate(
    run: Run,
    datasets: Datasets,
    original: SimulatedOriginal,
    bundle: Bundle,
    champion: Champion | None,
    gaps: list[Gap],
) -> Figures:
    plan, manifest, rival = original.plan, bundle.manifest, None
    gaps = [*gaps, *(succession_gaps(plan, manifest, champion) if champion else ())]
    # Perplexity cannot say which of two different models is better.
    if champion and not (champion.other_source(manifest) or champion.is_bundle(manifest)):
        if champion.manifest and champion.folder:
            rival = as_simulated("champion", Bundle(champion.folder, champion.manifest))
        else:
            gaps.append(Gap(CHAMPION_QUALITY, "the champion cannot be simulated: its copy in the registry is damaged"))
    drawn = {FIXED: datasets.evaluation, FRESH: datasets.fresh}
    held_out = {name: Questions(one, plan.recipe.benchmark, plan.served_limit) for name, one in drawn.items() if one}
    simulator = open_simulator(run, plan.recipe, original.model, plan.served_limit)
    candidate = as_simulated("candidate", bundle)
    with hold_device(simulator.how.device):
        findings, suites = run_simulation(simulator, candidate, rival, held_out, plan.recipe.gate, gaps)
    findings.gaps += template_faults(original.folder, bundle.folder, suites[FIXED].chats)
    if plan.architecture.sees_images and not any(one.samples.with_images for one in held_out.values()):
        findings.notes.append(NOT_JUDGED)
    run.cached = not simulator.worked
    kv_cache: KvCache = "fp8" if candidate.has_fp8_cache else "bf16"
    number = champion.number if champion else None
    return Figures(findings.comparisons[FIXED].quality, None, None, findings, number, kv_cache=kv_cache)
