import pytest
import torch

from kiln.kernels.linear import Weight, linear, pack
from kiln.kernels.replay import record, run_as_step, shared_workspace
from kiln.kernels.rowwise import rms_norm, rotate_
from kiln.kernels.split_product import SplitProduct


@pytest.mark.parametrize("workspace_bytes", [0, 1000, 1 << 20])
def test_a_replay_follows_its_inputs(workspace_bytes):
    table, weight = torch.randn(50, 24).bfloat16(), pack(Weight(torch.randn(40, 24).bfloat16()))
    ids = torch.tensor([3, 4, 5])

    def step():
        x = rms_norm(table[ids], table[0], 1e-5)
        x *= torch.tensor(2.0).add_(1)
        first, second = linear(x, weight).chunk(2, dim=1)
        return torch.cat([second, first.sort().values], dim=1).contiguous()

    recording = record(step, shared_workspace(workspace_bytes) if workspace_bytes else None)
    assert recording.result.equal(step())
    for _ in range(2):
        ids.random_(50)
        assert recording.replay().equal(step())


def test_recordings_share_a_workspace():
    workspace, x = shared_workspace(1 << 20), torch.randn(4, 8).bfloat16()
    small, large = (record(lambda rows=rows: rms_norm(x[:rows], x[0], 0.1), workspace) for rows in (2, 4))
    assert small.result.data_ptr() == large.result.data_ptr()
    x.normal_()
    assert small.replay().equal(rms_norm(x[:2], x[0], 0.1))


@pytest.mark.parametrize("step", [lambda x: x * x.max().item(), lambda x: x.nonzero(), lambda x: x[x > 0]])
def test_a_step_that_looks_at_values_is_not_replayed(step):
    x = torch.tensor([1.0, -2.0])
    recording = record(lambda: step(x))
    assert recording.result.equal(step(x))
    with pytest.raises(RuntimeError, match="cannot be replayed"):
        recording.replay()


def test_an_opaque_step_is_repeated_whole():
    x = torch.ones(1)
    recording = record(lambda: run_as_step(lambda: x.add_(x.item())))
    recording.replay()
    assert x.item() == 4


def test_indices_are_checked_on_every_replay():
    positions = torch.tensor([0])
    recording = record(lambda: rotate_(torch.ones(1, 1, 4).bfloat16(), positions, torch.ones(3, 4)))
    positions += 3
    with pytest.raises(ValueError, match="outside the table"):
        recording.replay()


def test_a_recorded_router_sees_reloaded_weights():
    product, fresh, x = SplitProduct(torch.randn(8, 64)), torch.randn(8, 64), torch.randn(2, 64).bfloat16()
    recording = record(lambda: product(x))
    product.reload(fresh)
    assert recording.replay().equal(SplitProduct(fresh)(x))
