from contextlib import closing
from dataclasses import replace

import pytest

from kiln.core.evaluation.client import Completions
from kiln.core.evaluation.quality import score
from kiln.serving.describe import describe_model
from kiln.serving.launch import build_launch
from kiln.serving.process.ports import claim_port
from kiln.serving.process.server import Server
from support.bundles import make_bundle, random_samples

pytestmark = pytest.mark.slow


def served_scores(bundle, log, rank_files):
    deployment = replace(
        describe_model(bundle, "tiny", None, [], check_files=False), rank_files=rank_files, cpu_cache_bytes=1 << 24
    )
    launch = build_launch(deployment, "cpu", claim_port())
    with Server("vLLM", launch, log) as server, closing(Completions(launch.url, "tiny")) as client:
        server.wait_until_ready(600)
        return score(client, random_samples())


@pytest.mark.extended
def test_workers_that_read_only_their_share_answer_the_same(tiny_source, tmp_path):
    bundle = make_bundle(tiny_source("qwen2_moe"), tmp_path / "bundle", tp=2, pp=2, rank_files=True)
    expected = served_scores(bundle, tmp_path / "whole.log", rank_files=False)
    (bundle / "model.safetensors").unlink()
    assert served_scores(bundle, tmp_path / "ranks.log", rank_files=True) == expected
    assert min(expected.logprobs) > -20
