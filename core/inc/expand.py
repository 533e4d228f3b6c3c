"""Intel's step 6: measurements of the whole model, for each of several ranks."""

from dataclasses import replace

from kiln.core.errors import InputError
from kiln.core.inc.file_names import MAX_WORLD_SIZE
from kiln.core.inc.nodes import Nodes, local_experts


def expand(nodes: Nodes, world_size: int) -> list[Nodes]:
    """Give each rank the whole model's maxima, which bound its own, and its share of the experts.

    So a MoE result suits expert-parallel serving only. As in Intel's script, the experts' matrices keep their
    global numbers: INC takes weight scales from the live weights.
    """
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise InputError(f"Cannot expand to {world_size} ranks. Choose 1 to {MAX_WORLD_SIZE}.")
    ranks = [dict(nodes) for _ in range(world_size)]
    for op, experts in local_experts(nodes).items():
        share, left_over = divmod(experts, world_size)
        if left_over:
            raise InputError(
                f"{world_size} ranks cannot share the {experts} experts of {op} equally. "
                f"Choose a world size that divides {experts}."
            )
        result, *per_expert = nodes[op].outputs
        for rank, expanded in enumerate(ranks):
            expanded[op] = replace(nodes[op], outputs=(result, *per_expert[rank * share : (rank + 1) * share]))
    return ranks
