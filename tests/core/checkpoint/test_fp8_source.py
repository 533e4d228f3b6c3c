import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from kiln.core.bundle.compressed.weights import write_dequantized
from kiln.core.bundle.verify import find_problems
from kiln.core.checkpoint.fp8_source import DequantizedTensors
from kiln.core.disk.ledger import Ledger
from kiln.core.errors import InputError
from kiln.core.models.checkpoint import Checkpoint
from support.bundles import make_bundle
from support.edits import all_tensors, editing_json, editing_tensors

FP8 = torch.float8_e4m3fn
WEIGHT = "model.layers.0.mlp.down_proj.weight"
BLOCKS = {"tensor": (999, 999), "channel": (1, 999), "block": (48, 48)}  # 48 leaves ragged edges


def quantize(weight, block):
    """Codes, the grid of scales, and the values that they stand for."""
    codes, values = torch.empty(weight.shape, dtype=FP8), torch.empty(weight.shape)
    grid = torch.empty([-(-size // step) for size, step in zip(weight.shape, block, strict=True)])
    for i in range(grid.shape[0]):
        for j in range(grid.shape[1]):
            tile = slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1])
            grid[i, j] = weight[tile].float().abs().max() / 448
            codes[tile] = (weight[tile].float() / grid[i, j]).to(FP8)
            values[tile] = codes[tile].float() * grid[i, j]
    return codes, grid, values.bfloat16()


def make_fp8(folder, strategy, method):
    """Returns the BF16 tensors that the folder then stands for."""
    expected = all_tensors(folder)
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name], grid, expected[name] = quantize(tensors[name], BLOCKS[strategy])
            scale = f"{name}_scale_inv" if (strategy, method) == ("block", "fp8") else f"{name}_scale"
            tensors[scale] = grid.reshape(()) if strategy == "tensor" else grid
            tensors[name.replace(".weight", ".input_scale")] = torch.tensor(0.1)
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.1)
    block = list(BLOCKS[strategy]) if strategy == "block" else None
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "block_structure": block}
    details = {"weight_block_size": block} if method == "fp8" else {"config_groups": {"group_0": {"weights": weights}}}
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": method, **details}
    return expected


@pytest.mark.parametrize("method", ["fp8", "compressed-tensors"])
@pytest.mark.parametrize("strategy", BLOCKS)
def test_an_fp8_source_gives_the_bundle_of_the_values_it_stands_for(own_source, tmp_path, strategy, method):
    folder, dequantized = own_source(), tmp_path / "dequantized"
    expected = make_fp8(folder, strategy, method)
    dequantized.mkdir()
    write_dequantized(Checkpoint(folder), Ledger(dequantized, ""))
    torch.testing.assert_close(all_tensors(dequantized), expected, rtol=0, atol=0)

    direct, roundabout = make_bundle(folder, tmp_path / "direct"), make_bundle(dequantized, tmp_path / "roundabout")
    for name in ("model.safetensors", "config.json"):
        assert (direct / name).read_bytes() == (roundabout / name).read_bytes()
    assert find_problems(direct) == []


@given(
    st.tuples(*[st.integers(1, 20)] * 2), st.tuples(*[st.integers(1, 9)] * 2), st.integers(0, 19), st.integers(1, 20)
)
def test_any_rows_of_any_block_grid_are_dequantized_exactly(tmp_path_factory, shape, block, start, count):
    folder, start = tmp_path_factory.mktemp("grid"), start % shape[0]
    codes, grid, values = quantize(torch.randn(shape, generator=torch.Generator().manual_seed(0)), block)
    save_file({"a.weight": codes, "a.weight_scale_inv": grid}, folder / "model.safetensors")
    tensors = DequantizedTensors(folder, {"weight_block_size": list(block)})
    assert torch.equal(tensors.read_rows("a.weight", start, start + count), values[start : start + count])


@pytest.mark.parametrize(
    ("scale", "message"),
    [(None, "has no weight_scale"), (torch.ones(3, 5), "does not fit"), (torch.tensor(torch.nan), "not a valid scale")],
)
def test_a_scale_that_cannot_be_right_is_named(own_source, scale, message):
    folder = own_source()
    make_fp8(folder, "tensor", "fp8")
    with editing_tensors(folder) as tensors:
        del tensors[f"{WEIGHT}_scale"]
        tensors |= {} if scale is None else {f"{WEIGHT}_scale": scale}
    with pytest.raises(InputError, match=f"{WEIGHT}.*{message}"):
        Checkpoint(folder).tensors.read(WEIGHT)


def test_fp8_weights_that_the_config_does_not_announce_are_refused(own_source):
    folder = own_source()
    with editing_tensors(folder) as tensors:
        tensors[WEIGHT] = tensors[WEIGHT].to(FP8)
    with pytest.raises(InputError, match="F8_E4M3"):
        Checkpoint(folder)
