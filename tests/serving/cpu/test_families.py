"""Every family that Kiln calibrates, through chunked prefill and decode, against transformers in float32."""

import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.data.images import load_processor
from kiln.core.data.rendering import Renderer
from kiln.core.data.rows import read_rows
from kiln.core.models.blueprint import auto_class
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.families import FAMILIES
from kiln.core.quantization.transformers_support import granite_experts
from support.bundles import make_bundle
from support.drafts import DRAFTS, save_with_draft
from support.edits import editing_tensors
from support.simulation import bundle_arithmetic, last_hidden
from support.tiny_models import SHAPE, TYPICAL, WITH_NODES, family_cases
from support.tiny_towers import TOWERS, asking_about, data_url

pytestmark = pytest.mark.slow
EVERY = family_cases(among=FAMILIES, quick=(*TYPICAL, "gpt_oss", "nemotron_h", "qwen3_5_moe", "gemma4"))
# The guard of Granite's experts, and the keys and values of Gemma 4's layers that share a cache.
UNUSED = re.compile(r"not_a_bias|language_model\.layers\.[23]\.self_attn\.[kv]_")


@pytest.mark.parametrize("family", EVERY)
def test_the_original_differs_by_bf16_rounding_alone(serve, models, family):
    served = serve(models.original(family))
    assert served.error_against(models.reference(family)) < (0.02 if family in WITH_NODES else 0.04)
    assert served.replayed or family not in WITH_NODES


@pytest.mark.parametrize("family", EVERY)
def test_the_bundle_loses_as_much_as_it_does_in_transformers(serve, models, family):
    """Two roundings agree only on the error's size. There the experts' inputs stay whole, so it is a little less."""
    bundle, reference = models.bundle(family), models.reference(family)
    served = serve(bundle, env={"WATCH_LOADING": "1"})
    assert not [name for name in served.unread if not UNUSED.search(name)]
    if FAMILIES[family].loads_unstacked:
        build = auto_class(AutoConfig.from_pretrained(bundle)).from_pretrained
        with granite_experts():
            rounded, loading = build(bundle, attn_implementation="eager", output_loading_info=True)
        assert not loading["missing_keys"]
    else:
        model = LayerwiseModel(Checkpoint(models.original(family)), torch.device("cpu"))
        fp8 = bundle_arithmetic(model.checkpoint, bundle)

        def rounded(tokens):
            return SimpleNamespace(logits=model.logits(last_hidden(model, tokens.tolist(), fp8))[None])

    error, expected = served.error_against(reference), served.error_against(reference, rounded)
    assert 0.02 < error < 0.6 and 0.8 < error / expected < 1.4  # unrelated logits would give an error of 1.4
    assert served.replayed or family not in WITH_NODES


@pytest.mark.parametrize("family", family_cases(among=DRAFTS, quick=["glm4_moe"]))
def test_vllms_draft_model_reads_every_tensor_of_its_layer(serve, family, tmp_path):
    draft = save_with_draft(tmp_path / "source", family)
    bundle = make_bundle(tmp_path / "source", tmp_path / "bundle")
    unread = serve(bundle, env={"WATCH_LOADING": "1", "LOAD_DRAFT": "1"}).unread
    assert not draft.keys() & set(unread)
    assert any(".layers.0." in name for name in unread)  # the model's own, so it was the draft that was watched


def test_a_tensor_that_vllm_passes_over_is_seen(serve, own_source):
    with editing_tensors(folder := own_source()) as tensors:
        tensors["model.rotary_emb.inv_freq"] = torch.ones(8)
    assert serve(folder, env={"WATCH_LOADING": "1"}).unread == ["model.rotary_emb.inv_freq"]


@pytest.mark.parametrize("family", family_cases(among=TOWERS, quick=["qwen3_vl", "gemma3"]))
def test_images_give_the_tokens_and_logprobs_that_they_do_in_transformers(serve, models, family):
    folder, request = models.original(family), asking_about(data_url(1), data_url(2, size=(64, 64)))
    sample = Renderer(Checkpoint(folder).load_tokenizer()).tokens(*read_rows(request))
    scores = {"temperature": 0, "ignore_eos": True, "max_tokens": 16, "logprobs": SHAPE["vocab_size"]}
    served = serve(
        folder, [scores | {"messages": request["messages"]}], max_num_batched_tokens=4096, max_model_len=1024
    )
    (answer,) = served.rounds[0]
    assert answer["prompt"] == sample
    sample += answer["tokens"][:-1]
    inputs = sample.inputs(load_processor(folder))
    with torch.no_grad():
        whole = models.reference(family)(**inputs | {"pixel_values": inputs["pixel_values"].float()})
    expected, found = whole.logits[0, -16:].log_softmax(-1), served.logprobs()
    assert ((found - expected).square().mean(1).sqrt() / expected.std(dim=1)).median() < 0.04


@pytest.mark.extended
@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h", "gpt_oss", "gemma4"])
def test_two_ranks_compute_what_one_does(serve, models, family):
    served = serve(models.original(family), tensor_parallel_size=2)
    assert served.error_against(models.reference(family)) < 0.04
