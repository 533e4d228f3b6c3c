from itertools import product

import pytest
import torch

from kiln.core.bundle.compressed.rank_files import NAN_BYTE, rank_folder, read_rank_files
from kiln.core.bundle.verify import find_problems
from kiln.core.errors import InputError
from kiln.core.models.rank_shares import Layout
from support.bundles import make_bundle
from support.edits import all_tensors

CASES = [
    ("llama", Layout(4, 2), {}),
    ("qwen2", Layout(2, 1), {"scale_method": "maxabs_pcs_pow2"}),
    ("phi3", Layout(2, 2), {}),
    ("gemma2", Layout(1, 2), {}),
    ("qwen2_moe", Layout(2, 1), {}),
    ("granitemoe", Layout(2, 2, True), {}),
    ("granitemoe", Layout(2, 1), {"block_names": ("experts",)}),
]


def bundle_for(source, folder, layout, **wishes):
    return make_bundle(
        source, folder, tp=layout.tp, pp=layout.pp, expert_parallel=layout.expert_parallel, rank_files=True, **wishes
    )


@pytest.mark.parametrize(("family", "layout", "wishes"), CASES)
def test_the_ranks_join_to_the_whole_and_each_holds_little_more_than_its_share(
    tiny_source, tmp_path, family, layout, wishes
):
    bundle = bundle_for(tiny_source(family), tmp_path / "bundle", layout, **wishes)
    whole = {name: tensor.flatten().view(torch.uint8) for name, tensor in all_tensors(bundle).items()}
    joined = {}
    for stage, rank in product(range(layout.pp), range(layout.tp)):
        for name, tensor in read_rank_files(bundle, layout, stage, rank):
            part = tensor.flatten().view(torch.uint8)
            assert ((part == whole[name]) | (part == NAN_BYTE)).all()
            joined[name] = torch.minimum(joined.get(name, part), part)
        held = sum(tensor.nbytes for tensor in all_tensors(rank_folder(bundle, stage, rank)).values())
        assert held < 1.4 * sum(map(len, whole.values())) / (layout.tp * layout.pp)
    torch.testing.assert_close(joined, whole)
    assert find_problems(bundle) == []


def test_files_for_other_sizes_are_refused(tiny_source, tmp_path):
    bundle = bundle_for(tiny_source(), tmp_path / "bundle", Layout(2))
    for layout, rank in ((Layout(1), 0), (Layout(4), 3)):
        with pytest.raises(InputError, match="no per-rank files for"):
            next(read_rank_files(bundle, layout, 0, rank))
