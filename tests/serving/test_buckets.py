import itertools
import json
import os
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.cli.main import main
from kiln.core.errors import InputError
from kiln.serving.gaudi.buckets.bucket_file import read_buckets
from kiln.serving.gaudi.buckets.default import default_buckets
from kiln.serving.gaudi.buckets.derive import best_sizes, plan_buckets
from kiln.serving.gaudi.buckets.shapes import Limits, Shapes, cost_of

COUNTS = {  # limits -> prompt and decode buckets, from vllm-gaudi 0.26's generator
    (2048, 32, 2048): (54, 32),
    (4096, 256, 2048): (63, 46),
    (32768, 64, 8192): (120, 82),
    (1000, 7, 512): (20, 23),
}
PLUGIN_VARIABLE = "KILN_TEST_VLLM_GAUDI"  # a checkout of vllm-gaudi; generating buckets needs no card
GENERATE = """
import json, sys
from vllm_gaudi.extension.bucketing.common import HPUBucketingManager
from vllm_gaudi.extension.runtime import get_config

get_config(hw="gaudi2", build="1.24.1.0", bridge_mode="eager", model_type="llama", prefix_caching=True)
found = []
for length, seqs, chunk in json.loads(sys.argv[1]):
    manager = HPUBucketingManager()
    manager.initialize(seqs, 1, 128, chunk, length)
    manager.num_hpu_blocks = 1 << 20
    manager.generate_prompt_buckets()
    manager.generate_decode_buckets()
    found.append([manager.prompt_buckets, manager.decode_buckets])
print(json.dumps(found))
"""


@pytest.mark.parametrize(("limits", "counts"), COUNTS.items())
def test_the_default_has_as_many_buckets_as_the_plugin_made(limits, counts):
    buckets = default_buckets(Limits(*limits))
    assert (len(buckets.prompt), len(buckets.decode)) == counts


@pytest.mark.skipif(not os.environ.get(PLUGIN_VARIABLE), reason=f"{PLUGIN_VARIABLE} names no copy of vllm-gaudi")
def test_the_default_is_what_the_plugins_own_generator_makes():
    cases = [*COUNTS, *itertools.product((256, 1664, 8192, 20_000), (1, 3, 64), (256, 2048))]
    command = [sys.executable, "-c", GENERATE, json.dumps(cases)]
    printed = subprocess.run(command, cwd=os.environ[PLUGIN_VARIABLE], stdout=subprocess.PIPE, check=True).stdout
    for limits, phases in zip(cases, json.loads(printed.splitlines()[-1]), strict=True):
        assert default_buckets(Limits(*limits)) == Shapes(*(list(map(tuple, shapes)) for shapes in phases)), limits


@settings(max_examples=15)
@given(st.lists(st.integers(1, 9000), min_size=1), st.integers(128, 9000), st.integers(1, 24), st.integers(128, 4096))
def test_derived_buckets_cover_every_shape_and_the_plugin_drops_none(lengths, length, seqs, chunk):
    limits = Limits(length, seqs, chunk)
    plan, context = plan_buckets(lengths, 64, limits), -(-(length - 1) // 128)
    prompts = [(1, min(chunk, length - 128 * blocks), blocks) for blocks in range((length - 1) // 128 + 1)]
    extremes = Shapes(prompts, [(seqs, 1, seqs * limits.blocks_per_request), (1, 1, 1)])
    assert plan.derived.uncovered == cost_of(plan.buckets, extremes).uncovered == 0
    assert all(1 < query <= min(chunk, length) and blocks <= context for _, query, blocks in plan.buckets.prompt)
    assert all(batch <= blocks <= batch * limits.blocks_per_request for batch, _, blocks in plan.buckets.decode)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=30))
def test_no_other_choice_of_as_many_sizes_pads_less(values):
    def work(sizes):
        return sum(min(size for size in sizes if size >= value) for value in values)

    sizes = best_sizes(values, 1, 12)
    assert work(sizes) == min(work([*others, 12]) for others in itertools.combinations(range(1, 12), len(sizes) - 1))


def test_the_command_writes_a_small_file_that_serving_takes(tiny_source, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("KILN_HOME", str(tmp_path))
    generator, data, file = random.Random(0), tmp_path / "data.txt", tmp_path / "buckets.txt"
    data.write_text("\n".join(f"{n} " + "a" * generator.choice([90, 100, 600, 1400]) for n in range(200)))
    model = str(tiny_source())
    assert main(["buckets", model, "--data", f"{data}#rows=line", "-o", str(file), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["derived"]["graphs"] < report["default"]["graphs"] * 0.7
    assert report["derived"]["prompt_padding"] <= report["default"]["prompt_padding"] + 0.03

    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert main(["serve", model, "--backend", "hpu", "--buckets", str(file), "--dry-run", "--json"]) == 0
    launch = json.loads(capsys.readouterr().out)
    assert "--max-model-len 1664 --max-num-seqs 64 --max-num-batched-tokens 2048" in " ".join(launch["command"])
    served = tmp_path / launch["env"]["VLLM_BUCKETING_FROM_FILE"]
    assert served.read_bytes().isascii() and read_buckets(served) == read_buckets(file)
    assert main(["buckets", model, "--data", str(data), "-o", str(data)]) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(1, 128, 0)\n(1, 1)", "line 2: not a bucket"),
        ("(1, 1, range(8, 64, step=8))", "line 1: not a bucket"),
        ("(1, 128, __import__('os'))", "line 1: not a bucket"),
        ("(1, [128, 256], range(0, 8, 4))", "both prompt buckets and decode"),
        ("(range(1, 999), 1, range(1, 999999999))", "more than 100,000"),
    ],
)
def test_a_file_that_would_crash_the_plugin_is_refused(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match=message):
        read_buckets(tmp_path / "file")


@pytest.mark.parametrize("longest", [128, 300, 384, 500, 1024, 4096, 9000])
def test_warm_up_reaches_every_prompt_bucket_and_those_cover_every_prompt(longest):
    limits = Limits(longest, 4, 2048)
    buckets = sorted(plan_buckets([40, 200, 290, longest - 1] * 8, 16, limits).buckets.prompt)

    def bucket_of(query, context):
        return next((bucket for bucket in buckets if bucket[1] >= query and bucket[2] >= context), None)

    # vllm-gaudi 0.26 warms a bucket up with as much of its context as fits beside its query.
    assert [bucket_of(query, min(context, (longest - query) // 128)) for _, query, context in buckets] == buckets
    for context in range((longest - 1) // 128 + 1):
        assert bucket_of(min(2048, longest - 128 * context), context)
