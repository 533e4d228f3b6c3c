"""Whether a candidate may replace the champion, as far as the records of the two decide it, and no benchmark."""

from collections.abc import Iterator

from kiln.core.bundle.manifest import Manifest
from kiln.core.evaluation.gaps import Gap
from kiln.serving.backends import backend_rank
from kiln.serving.plan import ServePlan
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.champion import Champion
from kiln.tasks.registry.holds import find_holds


def needs_a_person(plan: ServePlan) -> bool:
    """Whether nothing else may choose between the champion and another model."""
    return plan.recipe.gate.new_model == "wait" and not plan.held_out.has_tests


def succession_gaps(plan: ServePlan, candidate: Manifest, champion: Champion) -> Iterator[Gap]:
    if (difference := champion.other_source(candidate)) and needs_a_person(plan):
        reason = f"it has {difference} than the champion, so perplexity cannot say which is better"
        yield Gap(
            "the same source as the champion's", f"{reason}; without cases or tasks, only an approval can promote it"
        )
    theirs = champion.version.tags.get(version_tags.BACKEND)
    if backend_rank(theirs) > backend_rank(plan.backend):
        reason = f"the champion passed on {theirs}, and this was judged on {plan.backend}"
        yield Gap("as true a backend as the champion's", f"{reason}; run `kiln promote` on {theirs}")
    if not plan.held_out.is_own and champion.was_judged_on_own_text():
        reason = "the champion passed on your own data, and this was judged on the packaged texts"
        yield Gap("own data, as the champion had", f"{reason}; give --data or --eval-data")
    holds = () if champion.is_bundle(candidate) else find_holds(champion.run.tracker.client, plan.name)
    if held := [hold.version for hold in holds if hold.covers(candidate, champion.manifest)]:
        reason = f"version {max(held)} had these weights, and was rolled back"
        yield Gap("not rolled back", f"{reason}; it is held until it is approved")
