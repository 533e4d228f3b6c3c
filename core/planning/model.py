"""Plan the model: where it is, what it is, and how long its texts may be."""

from dataclasses import dataclass
from pathlib import Path

from kiln.core.bundle.kind import BundleKind
from kiln.core.checkpoint.source import ModelSource
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import QUANTIZATION
from kiln.core.models.opening import open_architecture, open_checkpoint
from kiln.core.recipe import Recipe

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


@dataclass(frozen=True)
class ModelPlan:
    source: ModelSource
    architecture: Architecture
    is_fp8: bool


def plan_model(source: ModelSource) -> ModelPlan:
    config = source.read_config()
    return ModelPlan(source, open_architecture(config), bool(config.get(QUANTIZATION)))


def check_folder(model: ModelPlan, kind: BundleKind, output: Path | None, *, needs_weights: bool) -> None:
    """Read a local model's headers. A plan alone can be made from config.json, before the weights arrive."""
    if model.source.commit:
        return
    folder = Path(model.source.model)
    if output and folder.is_relative_to(output):
        raise InputError(f"The output {output} holds the model itself. Choose another folder.")
    if needs_weights or any(path.suffix in WEIGHT_SUFFIXES for path in folder.iterdir()):
        open_checkpoint(folder)
    else:
        kind.check_index(folder, model.architecture)


def fit_lengths(recipe: Recipe, positions: int) -> Recipe:
    """Lower the recipe's lengths to what the model has positions for."""
    benchmark = recipe.benchmark
    if (recipe.serving.max_model_len or 0) > positions:
        raise InputError(f"serving.max_model_len is above the model's {positions} positions. Lower it.")
    output_tokens = min(benchmark.output_tokens, positions // 2)
    lengths = {
        "max_tokens": min(benchmark.max_tokens, positions - 1),  # scoring generates one token
        "prompt_tokens": min(benchmark.prompt_tokens, positions - output_tokens),
        "output_tokens": output_tokens,
    }
    data = recipe.data.model_copy(update={"max_tokens": min(recipe.data.max_tokens, positions)})
    return recipe.model_copy(update={"data": data, "benchmark": benchmark.model_copy(update=lengths)})
