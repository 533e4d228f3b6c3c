"""The files for the QUANT_CONFIG route, as a bundle's `inc/` and as `kiln calibrate` writes them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kiln.core.choices import INC_OPTIONS
from kiln.core.inc.module_filter import ModuleFilter
from kiln.core.inc.nodes import Nodes
from kiln.core.inc.selection import only_selected, selected_nodes
from kiln.core.inc.tree import write_tree
from kiln.core.models.architecture import Architecture
from kiln.core.quantization.scheme import Scheme


def write_inc_files(
    folder: Path,
    final_folder: Path | None,
    architecture: Architecture,
    scheme: Scheme,
    worlds: Sequence[Sequence[Nodes]],
    expert_parallel: bool,
    samples: int | None,
    provenance: dict[str, Any],
) -> None:
    """Write the files of `worlds`: each rank's nodes, for each card count. As on a card, blocked modules get none."""
    family_options: dict[str, str | bool] = {"scale_format": "SCALAR"} if architecture.latent else {}  # as Intel's
    write_tree(
        folder,
        final_folder=final_folder,
        worlds=[[only_selected(nodes, scheme, architecture) for nodes in ranks] for ranks in worlds],
        modules=[selected_nodes(scheme, architecture, len(ranks) if expert_parallel else 1) for ranks in worlds],
        device=scheme.device,
        scale_method=scheme.scale_method,
        module_filter=ModuleFilter(**scheme.inc_lists),
        samples=samples,
        provenance=provenance,
        runtime_options=family_options | dict(INC_OPTIONS[option] for option in scheme.inc_options),
    )
