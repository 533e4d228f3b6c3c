"""Find what a recipe names, and refuse what is missing. This loads no heavy library, so a typo costs a moment."""

from dataclasses import dataclass
from pathlib import Path

from kiln.core.bundle.output_folder import check_output
from kiln.core.checkpoint.adapter_config import Locate, with_base
from kiln.core.checkpoint.source import ModelSource, locate_model
from kiln.core.data.sources import Source, resolve_source
from kiln.core.evaluation.cases import Case
from kiln.core.evaluation.task_scores import Tasks, check_can_pass, plan_tasks
from kiln.core.inc.recordings import Recording, read_recording
from kiln.core.presets import PRESETS
from kiln.core.recipe import PACKAGED_SEARCH, Data, Recipe, changed, is_packaged


@dataclass(frozen=True)
class HeldOut:
    """What the gate asks the servers about."""

    source: Source
    fresh: Source | None  # a second set
    tasks: Tasks | None
    cases: tuple[Case, ...] = ()

    @property
    def has_tests(self) -> bool:
        return bool(self.tasks or self.cases)

    @property
    def is_own(self) -> bool:
        return any(source and not is_packaged(source.name) for source in (self.source, self.fresh))


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe  # with its preset fitted to the data
    model: ModelSource
    data: Source | None
    recording: Recording | None
    held_out: HeldOut | None  # None if nothing will be judged
    output: Path | None
    search: Source | None = None  # of the rows on which the preset auto chooses


def find_inputs(recipe: Recipe, locate: Locate = locate_model) -> Inputs:
    output = Path(recipe.output).expanduser().resolve() if recipe.output else None
    if output and recipe.until != "measure":
        check_output(output)
    model = with_base(locate(recipe.model, recipe.revision), recipe.base, recipe.base_revision, locate)
    recording = read_recording(Path(recipe.measure.recordings).expanduser()) if recipe.measure.recordings else None
    stand_in = PRESETS[recipe.quantization.preset].without_text
    if recording and stand_in and recipe.data.source == Data().source:
        recipe = changed(recipe, {"quantization.preset": stand_in})
    needs_text = not recording or recipe.quantization.tunes or recipe.quantization.ranks_layers
    data = resolve_source(recipe.data.source) if needs_text else None
    held_out = None
    if recipe.serves or recipe.until == "plan":
        fresh = recipe.benchmark.fresh_source
        source = resolve_source(recipe.held_out[0])
        held_out = HeldOut(source, resolve_source(fresh) if fresh else None, *plan_tests(recipe))
        if held_out.tasks:
            check_can_pass(held_out.tasks, recipe.gate.max_task_drop)
    search = None
    if recipe.quantization.searches and recipe.until != "measure":
        search = resolve_source(PACKAGED_SEARCH if is_packaged(recipe.held_out[0]) else recipe.held_out[0])
    return Inputs(recipe, model, data, recording, held_out, output, search)


def plan_tests(recipe: Recipe) -> tuple[Tasks | None, tuple[Case, ...]]:
    if not recipe.benchmark.cases:
        return plan_tasks(recipe.benchmark), ()
    from kiln.core.evaluation.case_file import read_cases  # jsonschema is slow to import

    return plan_tasks(recipe.benchmark), read_cases(recipe.benchmark.cases)
