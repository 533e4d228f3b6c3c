"""The table of families in docs/models.md.

    PYTHONPATH=tests python -m support.models_page

writes it anew, from the product's table and from what each family's tiny model is read as.
"""

import re
from copy import deepcopy
from pathlib import Path

from kiln.core.models.architecture import Architecture
from kiln.core.models.families import FAMILIES
from support import tiny_models
from support.plugin import NOT_ON_THE_PLUGIN
from support.tiny_towers import TOWERS

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
TABLE = re.compile(r"^\| Models \|.*\n(\|.*\n)+", re.MULTILINE)
COLUMNS = ("Models", "`model_type`", "Layers", "Images", "FP8 cache", "Intel's files", "On vllm-gaudi 0.26.0")


def row(name):
    family, text = FAMILIES[name], deepcopy(tiny_models.SHAPE | tiny_models.FAMILIES[name])
    config = {"text_config": text, "vision_config": TOWERS[name].vision} if name in TOWERS else text
    architecture = Architecture(config | {"model_type": name})
    layers = "MoE" if architecture.experts else "Dense"
    layers += ", latent attention" if architecture.latent else ""
    layers += ", hybrid" if any(layer.state_values for layer in architecture.layers) else ""
    marks = ("Yes" if has else "" for has in (architecture.sees_images, family.fp8_cache, family.has_nodes))
    return family.models, f"`{name}`", layers, *marks, NOT_ON_THE_PLUGIN.get(name, "A release passes.")


def models_page():
    lines = [f"| {' | '.join(cells)} |\n" for cells in (COLUMNS, *map(row, FAMILIES))]
    lines.insert(1, "|---" * len(COLUMNS) + "|\n")
    return TABLE.sub(lambda _: "".join(lines), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(models_page())
