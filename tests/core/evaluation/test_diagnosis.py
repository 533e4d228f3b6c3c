import shutil

import pytest

from kiln.core.bundle.manifest import read_manifest
from kiln.core.evaluation.diagnosis import inspect_bundle
from kiln.core.models.checkpoint import Checkpoint
from support.bundles import make_bundle
from support.edits import editing_tensors

LAYER = "model.layers.1"


@pytest.fixture(scope="module")
def sound(tiny_source, tmp_path_factory):
    return make_bundle(tiny_source(), tmp_path_factory.mktemp("sound") / "bundle", "gaudi3", tp=2)


def small_input_scale(tensors):
    tensors[f"{LAYER}.mlp.down_proj.input_scale"] /= 256


def clipping_cache(tensors):
    tensors[f"{LAYER}.self_attn.k_scale"] /= 64


def swapped(tensors):
    first, second = (f"model.layers.{index}.mlp.up_proj.weight" for index in (0, 1))
    tensors[first], tensors[second] = tensors[second], tensors[first]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda tensors: None, None),
        (small_input_scale, f"The input scale of {LAYER}.mlp.down_proj is 256 times too small and clips"),
        (clipping_cache, f"The KV cache scale {LAYER}.self_attn.k_scale is 64 times too small and clips"),
        (swapped, f"Weights are swapped: model.layers.0.mlp.up_proj.weight holds the source's {LAYER}.mlp.up_proj"),
    ],
)
def test_the_files_name_the_cause(sound, tiny_source, tmp_path, fault, cause):
    bundle = shutil.copytree(sound, tmp_path / "bundle")
    with editing_tensors(bundle) as tensors:
        fault(tensors)
    causes = inspect_bundle(bundle, read_manifest(bundle), Checkpoint(tiny_source()))
    assert [line.startswith(cause) for line in causes] == ([True] if cause else [])


def test_a_latent_caches_scale_is_checked_too(tiny_source, tmp_path):
    source = Checkpoint(tiny_source("deepseek_v3"))
    bundle = make_bundle(source.folder, tmp_path / "bundle", "gaudi3")
    assert inspect_bundle(bundle, read_manifest(bundle), source) == []
    with editing_tensors(bundle) as tensors:
        clipping_cache(tensors)
    (cause,) = inspect_bundle(bundle, read_manifest(bundle), source)
    assert cause.startswith(f"The KV cache scale {LAYER}.self_attn.k_scale is 64 times too small and clips")
