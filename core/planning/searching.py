"""Plan the search of the preset `auto`."""

import logging

from kiln.core.bundle.compressed.estimate import footprint
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.planning.quantization import choose_target
from kiln.core.planning.workload import guess_demand
from kiln.core.quantization.scheme import Scheme
from kiln.core.recipe import Recipe, changed

log = logging.getLogger(__name__)


def check_search_keys(recipe: Recipe) -> None:
    config = recipe.quantization
    if config.cards and not config.searches:
        raise InputError("--cards is for the preset auto. Add --preset auto, or set the cards with --tp.")
    if config.searches and (config.keep_share is not None or config.max_kl):
        log.warning("The preset auto chooses what stays in BF16 by the gate's limits, and not by keep_share or max_kl.")


def spread_over_cards(recipe: Recipe, architecture: Architecture) -> Recipe:
    """Unless it is set, the tensor parallel size is the least that holds BF16, or else as large as the cards allow."""
    serving, cards = recipe.serving, recipe.quantization.cards
    if cards and serving.cards > cards:
        raise InputError(f"--tp, --pp and --dp take {serving.cards} cards, and --cards is {cards}. Make them agree.")
    if not cards or serving.tp > 1:
        return recipe
    sizes = [tp for tp in architecture.parallel_sizes(serving.expert_parallel) if tp * serving.cards <= cards]
    plain, demand = Scheme(choose_target(recipe.target, None), "maxabs_hw", "bf16"), guess_demand(recipe, architecture)
    needs = footprint(architecture, plain, ([], []))
    roomy = (tp for tp in sizes if needs.spare_bytes(plain.device, (tp, serving.pp), demand) >= 0)
    return changed(recipe, {"serving.tp": next(roomy, sizes[-1])})
