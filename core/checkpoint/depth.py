"""How many layers a model may have, and how pipeline stages share them."""

MAX_LAYERS = 1024


def stage_depths(layers: int, pp: int) -> list[int]:
    """Layers in each pipeline stage. As in vLLM, the last stage, which has the head, never gets a spare one."""
    spare = layers % pp
    return [layers // pp + (pp - 1 - spare <= stage < pp - 1) for stage in range(pp)]
