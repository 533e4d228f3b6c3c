"""Kiln's V4 against transformers', in float32.

V4.1 has no such reference, so nothing here shows that it computes what DeepSeek's code does. Its tests show that it
uses every weight, that each limit acts where it should, and that batching, chunking and sharding change nothing.
"""

import json
import re
import shutil

import pytest
import torch

from kiln.core.checkpoint.deepseek.plan import plan_stages
from kiln.core.errors import InputError
from kiln.core.models.deepseek_v4 import V4Checkpoint
from kiln.serving.cpu.deepseek.engram import token_classes
from kiln.serving.cpu.deepseek.weights import Weights
from support.bundles import random_samples
from support.deepseek_models import make_rank_bundle, save_published, transformers_reference
from support.deepseek_runs import run_network
from support.edits import editing_json

TEXTS = random_samples((270, 3, 131))  # past the window, and two summaries of 128 tokens
UNEVEN = (1, 2, 61, 63, 1, 1, 1, 124, 1, 1, 1, 1, 7)  # single tokens where the summaries close
SHAPES = {
    "published": {},
    "ragged blocks": {
        "hidden_size": 160,
        "q_lora_rank": 136,
        "moe_intermediate_size": 192,
        "o_groups": 2,
        "hc_mult": 2,
    },
    "fp8 experts": {"fp4": False, "block": 32, "rope_scaling": None, "sliding_window": 128, "num_hash_layers": 0},
    "whole blocks": {"o_groups": 2, "o_lora_rank": 128, "moe_intermediate_size": 256, "num_experts_per_tok": 6},
}


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.cat(ours), torch.cat(theirs), rtol=0, atol=2e-4)  # logits vary by about 1


def kind_of(name):
    return re.sub(r"\.\d+\.", ".N.", name)


def logits_of(model):
    return [model(torch.tensor([text]), use_cache=False).logits[0] for text in TEXTS]


@pytest.mark.parametrize("shape", SHAPES)
def test_v4_matches_transformers_whole_and_split(tmp_path, shape):
    published = save_published(tmp_path / "source", **SHAPES[shape])
    expected = logits_of(transformers_reference(published, tmp_path / "reference"))
    assert_close(run_network(published.folder, TEXTS, UNEVEN), expected)
    bundle = make_rank_bundle(published.folder, tmp_path / "bundle", "gaudi3", tp=2, pp=2)
    assert_close(run_network(bundle, TEXTS, (200,), tp=2, pp=2), expected)


@pytest.mark.parametrize("original_names", [True, False])
def test_v4_reads_what_transformers_saves(deepseek, tmp_path, original_names):
    model = deepseek.reference()
    model.save_pretrained(tmp_path, save_original_format=original_names)
    assert_close(run_network(tmp_path, TEXTS), logits_of(model))


def test_in_bf16_a_source_differs_by_that_rounding_and_a_bundle_by_fp8(deepseek):
    expected = torch.cat(logits_of(deepseek.reference()))

    def error(folder):
        logits = torch.cat(run_network(folder, TEXTS, dtype=torch.bfloat16))
        return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()

    source, bundle = error(deepseek.source("v4").folder), error(deepseek.bundle("v4", "gaudi2", 1, 1))
    assert source < 0.1 and 2 * source < bundle < 0.5  # unrelated logits would give 1.4


@pytest.fixture(scope="module")
def v41_logits(deepseek):
    return [run_network(deepseek.source("v41").folder, [text])[0] for text in TEXTS]


def test_batching_and_chunking_do_not_change_v41(deepseek, v41_logits):
    assert_close(run_network(deepseek.source("v41").folder, TEXTS, UNEVEN), v41_logits)


@pytest.mark.extended
def test_every_kind_of_v41s_weights_reaches_its_logits(deepseek, v41_logits, monkeypatch):
    folder, stored = deepseek.source("v41").folder, Weights.stored
    specs = plan_stages(V4Checkpoint(folder).catalog, 1, 1)[0]
    # A scale goes with its matrix. Images and draft layers are not served here.
    kinds = {kind_of(name) for name in specs if not re.search(r"\.scale$|^(vision|image|mtp)|_vl$", name)}

    def has_effect(kind):
        def rolled(weights, name):
            tensor = stored(weights, name)
            if kind_of(name) != kind:
                return tensor
            return (
                tensor.contiguous()
                .view(torch.uint8)
                .flatten()
                .roll(tensor.itemsize)
                .view(tensor.dtype)
                .view(tensor.shape)
            )

        monkeypatch.setattr(Weights, "stored", rolled)
        return (run_network(folder, [TEXTS[0][:40]])[0] - v41_logits[0][:40]).abs().max() > 1e-3

    assert len(kinds) > 30 and not has_effect("none")
    assert [kind for kind in sorted(kinds) if not has_effect(kind)] == []


@pytest.mark.parametrize(("tp", "pp"), [(4, 1), (2, 2), (1, 3)])
def test_sharding_does_not_change_v41(deepseek, v41_logits, tp, pp):
    assert_close(run_network(deepseek.bundle("v41", "gaudi3", tp, pp), TEXTS, tp=tp, pp=pp), v41_logits)


def test_v41_computes_with_its_sidecars(deepseek, v41_logits):
    logits = torch.cat(run_network(deepseek.bundle("v41", "gaudi2", 2, 2), TEXTS, tp=2, pp=2))
    assert 0 < (logits - torch.cat(v41_logits)).abs().amax(1).median() < 0.01  # they lose only the smallest weights


@pytest.mark.parametrize(
    ("change", "first_affected"),
    [
        ({"candidate_topk_blocks": 99}, 12),
        ({"index_topk": 7}, 6),
        ({"engram_pad_token_id": 0}, 0),
        ({"sliding_window": 25}, 24),
    ],
)
def test_each_limit_of_v41_takes_effect_where_it_should(deepseek, v41_logits, tmp_path, change, first_affected):
    folder = shutil.copytree(deepseek.source("v41").folder, tmp_path / "source")
    with editing_json(folder / "config.json") as config:
        config["text_config"] |= change
    moved = (run_network(folder, [TEXTS[0][:40]])[0] - v41_logits[0][:40]).abs().amax(1) > 1e-3
    assert moved.any() and first_affected <= int(moved.nonzero()[0]) <= first_affected + 3


def test_engram_takes_tokens_that_differ_in_case_or_spacing_as_one(deepseek, tmp_path):
    folder = deepseek.source("v41").folder
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"] | {added["content"]: added["id"] for added in tokenizer["added_tokens"]}
    classes = token_classes(folder / "tokenizer.json")
    for first, second, same in (
        (" The", "the", True),
        ("A", "a", True),
        ("Ġ", "Ċ", True),
        ("a", "b", False),
        ("Ã", "Ä", False),
    ):
        assert (classes[ids[first]] == classes[ids[second]]) == same

    with editing_json(shutil.copytree(folder, tmp_path / "source") / "config.json") as config:
        config["text_config"]["engram_compressed_vocab_size"] += 1
    with pytest.raises(InputError, match="must be the model's own"):
        run_network(tmp_path / "source", TEXTS)
