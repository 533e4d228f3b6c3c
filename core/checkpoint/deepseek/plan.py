"""Plan every tensor of every rank file from headers alone. Names, splits and fields are the 1Cat fork's."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from kiln.core.checkpoint.deepseek.catalog import Catalog, check_names
from kiln.core.checkpoint.deepseek.names import LOOKUP_TABLE, ROUTED_EXPERT, Shape, model_shapes, scale_of
from kiln.core.errors import InputError
from kiln.kernels.mxfp4 import BLOCK, GROUP

LAYOUT_VERSION = 2  # of the experts, as the fork counts
DRAFT_EMBEDDING = "mtp.embed.weight"
_LAYER = re.compile(r"layers\.(\d+)\.")
_IN_FIRST_STAGE = ("embed.", "vision.", "aligner.", "image_")
_BY_ROWS = re.compile(
    r"(embed|head)\.weight|(layers|mtp)\.\d+\.(attn\.attn_sink|.*\b(wq_b|wo_a|weights_proj|w1|w3|markov_head\.(embed|head))\.weight)"
)
_BY_COLUMNS = re.compile(r"(layers|mtp)\.\d+\..*\b(wo_b|w2)\.weight")


@dataclass(frozen=True)
class Spec:
    """One tensor of a rank file, and where in the source it comes from."""

    dtype: str
    shape: Shape
    # For a tensor that is copied or sliced:
    source: str | None = None
    source_dtype: str | None = None
    tp_axis: int | None = None
    block: Shape | None = None  # Kiln's addition, on FP8 scales. A slice through a block makes the grid finer.
    # For a layer's MXFP4 experts:
    original_shape: Shape | None = None  # [experts, rows, columns] on this rank, without padding
    source_pattern: str | None = None
    layout_version: int | None = None
    projection_rows: int | None = None  # of gate, and of up, where those are padded
    padded_projection_rows: int | None = None

    def as_json(self) -> dict[str, Any]:
        kept = ("tp_axis",) if self.source else ()
        return {key: value for key, value in vars(self).items() if value is not None or key in kept}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Spec":
        return cls(**{key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()})  # type: ignore[arg-type]


Specs = dict[str, Spec]


def rank_name(stage: int, rank: int) -> str:
    return f"pp{stage}-tp{rank}"


def plan_stages(catalog: Catalog, tp: int, pp: int) -> list[Specs]:
    """For each pipeline stage, what each of its ranks holds. Engram tables are in none: the host holds them once."""
    layers, needed = catalog.config.stage_layers(pp), model_shapes(catalog.config)
    stages: list[Specs] = [{} for _ in layers]
    stage_of_layer = {index: stage for stage, own in zip(stages, layers, strict=True) for index in own}

    def stage_of(name: str) -> Specs:
        if match := _LAYER.match(name):
            return stage_of_layer.get(int(match[1]), stages[-1])
        return stages[0 if name.startswith(_IN_FIRST_STAGE) else -1]

    packed: dict[str, set[str]] = defaultdict(set)
    for name in filter(catalog.is_mxfp4, catalog.info):
        packed[name.rsplit(".", 3)[0]] |= {name, scale_of(name)}
    for prefix in packed:
        stage_of(prefix).update(_expert_specs(catalog, prefix, packed[prefix], tp))

    for name in catalog.info:
        if LOOKUP_TABLE.fullmatch(name) or (name.endswith(".scale") and catalog.is_block_fp8(name[:-5] + "weight")):
            continue
        if (match := ROUTED_EXPERT.fullmatch(name)) and match["experts"] in packed:
            if name not in packed[match["experts"]]:
                raise InputError(f"{name} is not MXFP4, as other experts of its layer are. Fetch the checkpoint again.")
            continue
        stage_of(name).update(_sliced_specs(catalog, name, tp, name in needed))
    if catalog.config.is_v41:  # its draft layers cannot borrow the first stage's
        stages[-1].setdefault(DRAFT_EMBEDDING, stages[0]["embed.weight"])
    return stages


def _sliced_specs(catalog: Catalog, name: str, tp: int, is_needed: bool) -> Specs:
    info = catalog.info[name]
    axis = 0 if _BY_ROWS.fullmatch(name) else 1 if _BY_COLUMNS.fullmatch(name) else None
    if axis is not None and (len(info.shape) <= axis or info.shape[axis] % tp):
        if is_needed:
            raise InputError(f"{name} has shape {list(info.shape)}, which {tp} ranks cannot share. Lower --tp.")
        axis = None
    shape = tuple(size // tp if place == axis else size for place, size in enumerate(info.shape))
    weight = Spec(_stored(info.dtype), shape, name, info.dtype, axis)
    if not catalog.is_block_fp8(name):
        return {name: weight}
    block = tuple(
        math.gcd(side, shape[place]) if place == axis and tp > 1 else side
        for place, side in enumerate(catalog.config.weight_block_size)
    )
    grid, dtype = (
        tuple(-(-size // side) for size, side in zip(shape, block, strict=True)),
        catalog.info[scale_of(name)].dtype,
    )
    return {name: weight, scale_of(name): Spec(_stored(dtype), grid, scale_of(name), dtype, axis, block)}


def _expert_specs(catalog: Catalog, prefix: str, names: set[str], tp: int) -> Specs:
    count = 1 + max(int(name.rsplit(".", 3)[1]) for name in names)
    check_names(
        names,
        [f"{prefix}.{expert}.{part}.weight" for expert in range(min(count, len(names))) for part in ("w1", "w3", "w2")],
        catalog.folder,
    )
    width, hidden = catalog.info[f"{prefix}.0.w1.weight"].shape[0], catalog.config.hidden_size
    for name in (name for name in names if name.endswith(".weight")):
        if catalog.info[name].shape != ((hidden, width // 2) if ".w2." in name else (width, hidden // 2)):
            raise InputError(
                f"{name} differs in shape from the other experts of its layer. Fetch the checkpoint again."
            )
    if width % (tp * GROUP):
        raise InputError(f"{tp} ranks cannot share experts {width} wide in whole groups of {GROUP}. Lower --tp.")

    own, specs = width // tp, {}
    for part, rows, columns, matrices in (("w13", own, hidden, 2), ("w2", hidden, own, 1)):
        blocks, depth = -(-rows // BLOCK), columns + -columns % BLOCK
        spec = Spec(
            "I16",
            (count, matrices * blocks, depth * BLOCK // 4),
            original_shape=(count, matrices * rows, columns),
            source_pattern=prefix + ".{expert}.{projection}.{kind}",
            layout_version=LAYOUT_VERSION,
        )
        if part == "w13" and rows % BLOCK:
            spec = replace(spec, projection_rows=rows, padded_projection_rows=blocks * BLOCK)
        specs[f"{prefix}.{part}_q16"] = spec
        specs[f"{prefix}.{part}_s16"] = replace(spec, dtype="BF16", shape=(*spec.shape[:2], depth * BLOCK // GROUP))
    return specs


def _stored(dtype: str) -> str:
    return "U8" if dtype == "F8_E8M0" else dtype  # Intel's torch has no E8M0
