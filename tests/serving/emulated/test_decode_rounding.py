"""The kernels' contract for decoding, against the plugin's own paged attention."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kiln.kernels.attention import AttentionSettings, Rounding, reference_attention
from kiln.kernels.fp8 import LIMITS
from kiln.serving.describe import describe_model
from kiln.serving.launch import build_launch
from kiln.serving.process.site import with_site
from support.bundles import make_bundle
from support.plugin import PLUGIN_PYTHON, needs_plugin

pytestmark = [pytest.mark.slow, pytest.mark.extended, needs_plugin]
SCALES = (2**-9, 2**-6, 2**-5)


@pytest.mark.parametrize("target", LIMITS)
def test_every_rounding_is_in_its_place(target, tiny_source, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_VLLM_PYTHON", PLUGIN_PYTHON)
    bundle = make_bundle(tiny_source("llama"), tmp_path / "bundle", target)
    launch = with_site(build_launch(describe_model(bundle, "tiny", 1, [], check_files=False), "emulated", 1), tmp_path)
    torch.manual_seed(0)
    q, k, v = (torch.randn(tokens, heads, 64).bfloat16() for tokens, heads in ((1, 32), (300, 8), (300, 8)))
    save_file({"q": q, "k": k, "v": v, "scales": torch.tensor(SCALES)}, file := tmp_path / "step.safetensors")
    env = {name: value for name, value in (os.environ | launch.env).items() if value is not None}
    subprocess.run([PLUGIN_PYTHON, Path(__file__).with_name("plugin_decode.py"), file], env=env, check=True)

    def share_that_differs(rounds_sums):
        settings = AttentionSettings(64**-0.5, rounding=Rounding(LIMITS[target], *SCALES, rounds_sums))
        return (reference_attention(q, k, v, settings) != load_file(file)["out"]).float().mean()

    assert share_that_differs(target == "gaudi2") < 0.05 < 0.3 < share_that_differs(target != "gaudi2")
