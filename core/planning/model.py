"""Plan the model: where it is, what it is, and how long its texts may be."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kiln.core.bundle.kind import BundleKind
from kiln.core.calibration.proof import prove_layerwise
from kiln.core.checkpoint.files import weight_files
from kiln.core.checkpoint.source import ModelSource
from kiln.core.checkpoint.tokenizer import has_tokenizer, read_tokenizer
from kiln.core.data.chats import Chat, RowError
from kiln.core.data.rendering import Renderer
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import QUANTIZATION
from kiln.core.models.families import FAMILIES, OWN_FORMAT_FAMILIES
from kiln.core.models.given import check_is_quantized, read_given, served_config
from kiln.core.models.opening import open_architecture
from kiln.core.models.served_config import check_generates
from kiln.core.recipe import Recipe

PROBE = Chat([{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "user")])


@dataclass(frozen=True)
class ModelPlan:
    source: ModelSource
    architecture: Architecture
    is_fp8: bool


def plan_model(source: ModelSource) -> ModelPlan:
    raw_config = source.read_config()
    if folder := (source.base or source).folder:
        check_is_quantized(folder, raw_config)
    config = served_config(raw_config, has_adapter=bool(source.base))
    architecture = open_architecture(config)
    check_generates(config)
    if architecture.model_type not in (*FAMILIES, *OWN_FORMAT_FAMILIES):
        prove_layerwise(architecture)
    return ModelPlan(source, architecture, bool(config.get(QUANTIZATION)))


def check_folder(
    model: ModelPlan, kind: BundleKind, output: Path | None, *, needs_weights: bool, needs_text: bool
) -> None:
    """Read a local model's headers. A plan alone can be made from config.json, before the weights arrive."""
    source = model.source
    for folder in (source.folder, source.base and source.base.folder):
        if output and folder and folder.is_relative_to(output):
            raise InputError(f"The output {output} holds the model itself. Choose another folder.")
    if not ((folder := (source.base or source).folder) and source.folder):
        return
    if not (needs_weights or weight_files(folder)):
        kind.check_index(folder, model.architecture)
        return
    given = read_given(folder, source.folder if source.base else None)
    if needs_text and (needs_weights or has_tokenizer(given.tokenizer_folder)):
        check_tokens_fit(given.tokenizer_folder, given.config.get("text_config", given.config).get("vocab_size"))


def check_tokens_fit(folder: Path, embeddings: int | None) -> None:
    """Refuse a template that uses tokens which were added to the tokenizer, and not to the model."""
    renderer = Renderer(read_tokenizer(folder, str(folder)))
    with suppress(RowError):
        if embeddings and (last := max(renderer.tokens(PROBE), default=0)) >= embeddings:
            raise InputError(
                f"A chat gives the token {last}, but the model has {embeddings} embeddings. "
                "Call resize_token_embeddings "
                f"before training, or put the model's own tokenizer and chat template into {folder}."
            )


def fit_lengths(recipe: Recipe, architecture: Architecture) -> Recipe:
    """Lower the recipe's lengths to what the model has positions for."""
    benchmark, positions = recipe.benchmark, architecture.max_positions
    if (wanted := recipe.serving.max_model_len or 0) > positions:
        rope = getattr(architecture.config, "rope_parameters", None) or {}
        stretched = (rope.get("factor") or 1) * rope.get("original_max_position_embeddings", positions)
        cure = "Lower it."
        if rope.get("rope_type") == "yarn" and wanted <= stretched:
            cure = f"vLLM does not raise that for YaRN: set max_position_embeddings to {int(stretched)} in config.json."
        raise InputError(f"serving.max_model_len is above the model's {positions} positions. {cure}")
    output_tokens = min(benchmark.output_tokens, positions // 2)
    lengths = {
        "max_tokens": min(benchmark.max_tokens, positions - 1),  # scoring generates one token
        "prompt_tokens": min(benchmark.prompt_tokens, positions - output_tokens),
        "output_tokens": output_tokens,
    }
    data = recipe.data.model_copy(update={"max_tokens": min(recipe.data.max_tokens, positions)})
    return recipe.model_copy(update={"data": data, "benchmark": benchmark.model_copy(update=lengths)})
