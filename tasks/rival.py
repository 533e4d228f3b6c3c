"""The champion that the trials of a search are set beside."""

from kiln.core.bundle.manifest import Bundle
from kiln.core.models.pinned import Model
from kiln.core.planning.plan import Plan
from kiln.tasks.checkpoint import source_record
from kiln.tasks.registry.champion import find_champion
from kiln.tasks.runtime.tracked_run import TrackedRun


def same_sourced_champion(run: TrackedRun, plan: Plan, model: Model) -> Bundle | None:
    """None if it was made from another model, which token-level checks cannot rank."""
    champion = find_champion(run, plan.name)
    if not (champion and champion.manifest and champion.manifest.kind == plan.quant.kind.name):
        return None
    is_same = champion.manifest.source.key == source_record(plan.model.source, model).key
    return Bundle(champion.folder, champion.manifest) if is_same and champion.folder else None
