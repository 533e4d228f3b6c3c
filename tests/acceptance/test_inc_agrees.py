"""Intel's own code finds Kiln's scales under every method and layout, and notices files that are wrong."""

from dataclasses import replace

import pytest

from kiln.core.bundle.compressed.inc_files import write_inc_files
from kiln.core.calibration.measure import measure
from kiln.core.calibration.rounds import MeasureSettings
from kiln.core.inc.file_names import FileName
from kiln.core.inc.nodes import fill_idle_experts, leaf_name
from kiln.core.inc.rank_nodes import rank_nodes
from kiln.core.inc.reading import read_measurements
from kiln.core.inc.selection import resolve_scheme
from kiln.core.inc.writing import measurement_files
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS
from kiln.core.numerics.scale_rules import SCALE_FLOOR
from kiln.core.recipe import Quantization
from support.inc_acceptance import Start, needs_inc, run_inc
from support.inc_acceptance_model import rank_modules

pytestmark = needs_inc

ONE_CARD = FileName("inc_output", 1, 0)
LAYER = "model.layers.1"
OP = f"{LAYER}.mlp.experts.routed_experts.moe_op"
# Family, cards, expert parallelism. Four cards share the two KV heads.
LAYOUTS = [("llama", 4, False), ("qwen2_moe", 2, False), ("mixtral", 2, True)]
LISTS = {"allow_names": ("mlp",), "allow_types": ("ParallelLMHead",), "block_names": (r"layers\.0\.", "gate_up")}
# The node, what is done to it, and what is then found.
DAMAGE = {
    "missing node": (f"{LAYER}.self_attn.qkv_proj", lambda node: None, "qkv_proj has no measurement"),
    "missing output": (f"{LAYER}.self_attn.o_proj", lambda node: replace(node, outputs=()), "Traceback"),
    "missing expert": (OP, lambda node: replace(node, outputs=node.outputs[:-1]), "IndexError"),
    "stale scales": ("lm_head", lambda node: replace(node, inputs=(node.inputs[0] * 64,)), "lm_head has other scales"),
}


@pytest.fixture(scope="module")
def write_files(models, tmp_path_factory):
    """Returns each rank's `Start`."""
    checkpoints = {family: Checkpoint(folder) for family, folder in models.items()}
    samples = [range(2, 60), range(200, 20, -3)]
    statistics = {
        family: measure(checkpoint, [*map(list, samples)], MeasureSettings(), tmp_path_factory.mktemp("journal"))
        for family, checkpoint in checkpoints.items()
    }

    def write(target, family, size=1, expert_parallel=False, **keys):
        folder, architecture = tmp_path_factory.mktemp("tree"), checkpoints[family].architecture
        scheme = resolve_scheme(Quantization(**keys), target, architecture)
        ranks = fill_idle_experts(rank_nodes(architecture, statistics[family], target, size, expert_parallel))
        write_inc_files(folder, folder, architecture, scheme, [ranks], expert_parallel, len(samples), {})
        config = folder / f"maxabs_quant_{scheme.device.folder}.json"
        return [
            Start(config, rank_modules(models[family], rank, size, expert_parallel), rank, size) for rank in range(size)
        ]

    return write


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return DEVICES[request.param]


@pytest.fixture(scope="module")
def starts(write_files, device):
    starts = {name: write_files(device.name, "llama", scale_method=name)[0] for name in SCALE_METHODS}
    starts["lists"] = write_files(device.name, "llama", **LISTS)[0]
    for layout in LAYOUTS:
        # These scales are not rounded to powers of two, so a weight from the wrong shard shows.
        starts |= {
            (layout, start.rank): start for start in write_files(device.name, *layout, scale_method="maxabs_arbitrary")
        }
    for case, (module, change, _finding) in DAMAGE.items():
        (starts[case],) = write_files(device.name, "qwen2_moe")
        folder = starts[case].config.parent / device.folder
        data = read_measurements(folder, ONE_CARD)
        nodes = {name: node for name, node in (data.nodes | {module: change(data.nodes[module])}).items() if node}
        (folder / ONE_CARD.npz).write_bytes(measurement_files(ONE_CARD, replace(data, nodes=nodes), [])[ONE_CARD.npz])
    starts["other card count"] = replace(starts["maxabs_hw"], world_size=2)
    return starts


@pytest.fixture(scope="module")
def outcomes(starts, device):
    return run_inc(device.name, starts)


def as_list(scale):
    return list(scale) if isinstance(scale, tuple) else [scale]


@pytest.mark.parametrize("name", SCALE_METHODS)
def test_inc_finds_the_same_scales(name, device, starts, outcomes):
    method, outcome = SCALE_METHODS[name], outcomes[name]
    assert outcome.faults == []
    measured = read_measurements(starts[name].config.parent / device.folder, ONE_CARD).nodes
    for module, weight in starts[name].modules.items():
        if weight.numel():
            found = outcome.loaded[module]
            by_row = found.weight[0] if method.per_row else found.weight
            assert as_list(by_row) == method.weight_scale(weight, device).flatten().tolist(), module
            activation = None if method.dynamic else method.activation_scale(measured[module].inputs[0], device)
            assert found.inputs == (activation,), module


def test_inc_follows_the_allow_and_block_lists(outcomes):
    assert outcomes["lists"].faults == []
    assert set(outcomes["lists"].loaded) == {f"{LAYER}.mlp.down_proj", "lm_head"}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_rank_has_the_scales_of_its_own_shards(layout, outcomes):
    family, size, _expert_parallel = layout
    for rank in range(size):
        outcome = outcomes[layout, rank]
        assert outcome.faults == []
        leaves = set(map(leaf_name, outcome.loaded))
        assert ("moe_op" in leaves, "k_cache" in leaves) == (family != "llama", family != "mixtral")
        assert min(scale for node in outcome.loaded.values() for scale in node.inputs) >= SCALE_FLOOR


@pytest.mark.parametrize("case", DAMAGE)
def test_damaged_files_are_noticed(case, outcomes):
    (fault,) = outcomes[case].faults
    assert DAMAGE[case][2] in fault


def test_files_for_another_card_count_are_noticed(outcomes):
    assert "inc_output_hooks_maxabs_0_2.npz" in outcomes["other card count"].error
