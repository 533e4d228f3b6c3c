"""Intel Neural Compressor itself quantizes the original, from the measurements that Kiln put in a bundle."""

import json
import subprocess

import pytest

from kiln.api import serve
from kiln.cli.main import main
from support.bundles import make_bundle
from support.plugin import AS_PUBLISHED, PLUGIN_PYTHON, needs_plugin
from support.tiny_models import save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.extended, needs_plugin]


@pytest.mark.parametrize(("family", "target"), [("llama", "gaudi2"), ("qwen3_moe", "gaudi3")])
def test_kiln_bench_finds_it_close_to_the_original(family, target, tmp_path, monkeypatch, capsys):
    if subprocess.run([PLUGIN_PYTHON, "-c", "import neural_compressor"], capture_output=True).returncode:
        pytest.skip("the plugin's Python has no Intel Neural Compressor")
    monkeypatch.setenv("KILN_VLLM_PYTHON", PLUGIN_PYTHON)
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))
    source = save_tiny_model(tmp_path / "source", family, **AS_PUBLISHED.get(family, {}))
    bundle = make_bundle(source, tmp_path / "bundle", target, kv_cache="fp8", hashes_source=True)
    with (
        serve(source, backend="emulated", max_model_len=256) as original,
        serve(bundle, backend="emulated", max_model_len=256, route="inc", original=source) as quantized,
    ):
        main(["bench", "--url", quantized, "--original", original, "--samples", "4", "--json"])
    found = json.loads(capsys.readouterr().out)["comparisons"]["fixed"]
    # Above 0, or nothing was quantized. A random model's top tokens nearly tie, so FP8 changes a fifth of them.
    # Its logits spread by 0.64 and FP8 moves them by about a tenth of that. KL is half that error's square: 0.002.
    assert 5e-4 < found["quality"]["kl"] < 8e-3 and 5e-4 < found["greedy"]["kl"]["value"] < 8e-3
    assert 0.75 < found["quality"]["top1_agreement"] < 1
