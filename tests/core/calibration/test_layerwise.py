"""The layer-by-layer pass against transformers' whole model, for every family and for some that have no row."""

import json
import re

import pytest
import torch

from kiln.core.calibration import attention
from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.calibration.proof import differences, prove_layerwise
from kiln.core.data.images import load_processor
from kiln.core.data.rendering import Renderer
from kiln.core.data.rows import read_rows
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.families import FAMILIES
from kiln.core.models.given import read_given
from support.bundles import measure_samples, random_samples
from support.edits import editing_tensors
from support.simulation import last_hidden
from support.tiny_models import SHAPE, WINDOWED, family_cases, save_tiny_model, whole_model
from support.tiny_towers import TOWERS, asking_about, data_url

UNLISTED = ("starcoder2", "cohere2", "exaone4", "seed_oss", "olmoe", "phi", "glm4", "gemma4_text")
CPU = torch.device("cpu")


def expected_logits(whole, samples):
    with torch.no_grad():
        return torch.cat([whole(input_ids=torch.tensor([sample])).logits[0] for sample in samples])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_of_samples_side_by_side_are_those_of_each_alone(family, own_source):
    with editing_tensors(folder := own_source(family)) as tensors:  # fresh norms are ones, and fresh sinks alike
        tensors |= {name: one + 0.2 * torch.randn_like(one) for name, one in tensors.items() if one.ndim == 1}
    model, samples = LayerwiseModel(Checkpoint(folder), CPU), random_samples((70, 9, 40))
    expected = expected_logits(whole_model(folder), samples)
    torch.testing.assert_close(model.logits(last_hidden(model, samples)), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", TOWERS)
def test_with_images_too(family, tiny_source):
    checkpoint = Checkpoint(tiny_source(family))
    request = asking_about(data_url(1), data_url(2, size=(64, 64))) | {"response": {"choices": [{"text": "A cat."}]}}
    sample = Renderer(checkpoint.load_tokenizer()).tokens(*read_rows(request))
    assert len(sample) > sample.prompt
    with torch.no_grad():
        inputs = sample.inputs(load_processor(checkpoint.folder))
        expected = whole_model(checkpoint.folder)(**inputs | {"pixel_values": inputs["pixel_values"].float()}).logits[0]
    model = LayerwiseModel(checkpoint, CPU)
    seeing, blind = (model.logits(last_hidden(model, [tokens])) for tokens in (sample, list(sample)))
    torch.testing.assert_close(seeing, expected, atol=2e-4, rtol=1e-3)
    assert (blind - expected).abs().max() > 0.05


@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid", "nemotron_h", "gemma4"])
def test_the_order_of_samples_changes_no_range(family, tiny_source):
    checkpoint, samples = Checkpoint(tiny_source(family)), random_samples()
    forward, backward = (measure_samples(checkpoint, some).maxima for some in (samples, samples[::-1]))
    torch.testing.assert_close(forward, backward, atol=0, rtol=0)


def test_llama_4_is_measured_with_its_attention_temperature(tmp_path):
    folder = save_tiny_model(tmp_path, "llama4_text", floor_scale=8)
    with torch.no_grad():
        assert not [*differences(whole_model(folder), Checkpoint(folder), random_samples((70,)))]


@pytest.mark.parametrize("family", family_cases(among=UNLISTED, quick=["cohere2", "phi"]))
def test_a_family_without_a_row_is_proven_from_its_published_size(family):
    from transformers import AutoConfig

    assert family not in FAMILIES
    architecture = Architecture(json.loads(AutoConfig.for_model(family).to_json_string(use_diff=False)))
    assert sum(layer.size for layer in architecture.layers) > 10**9
    prove_layerwise(architecture)


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("deepseek_v32", "changes its own mask"),
        ("gpt2", "no attention made of linears"),
        ("t5", "no decoder that writes text|have attention with positions"),
        ("mamba", "have attention with positions"),
        ("my_own", "which transformers .* does not know"),
    ],
)
def test_others_are_refused_with_the_cause(family, cause):
    with pytest.raises(InputError, match=cause):
        prove_layerwise(Architecture({"model_type": family}))


def test_the_proof_names_the_layer_in_which_a_mask_was_dropped(monkeypatch):
    monkeypatch.setattr(
        attention.Mask, "rows", lambda _, first, last, keys, __: torch.ones(keys, keys).tril()[first:last] > 0
    )
    with pytest.raises(InputError, match=re.escape("the output of model.layers.0 differs")):
        prove_layerwise(Architecture(SHAPE | {"model_type": "starcoder2", "sliding_window": 4096}))


def test_an_unknown_argument_of_attention_is_refused(tiny_source):
    model = LayerwiseModel(Checkpoint(tiny_source()), CPU)
    batch, hidden = model.embed(random_samples())
    batch.calls[0].options["position_bias"] = torch.zeros(1)
    with pytest.raises(InputError, match="LlamaAttention gives its attention position_bias"):
        model.run_layer(model.load_layer(0), 0, batch, hidden)


def test_ministral_computes_the_same_under_mistrals_name(tmp_path):
    whole = whole_model(folder := save_tiny_model(tmp_path, "ministral", **WINDOWED))
    (folder / "config.json").write_text(json.dumps(read_given(folder).config))
    with torch.no_grad():
        assert not [*differences(whole, checkpoint := Checkpoint(folder), random_samples((70,)))]
    assert checkpoint.architecture.model_type == "mistral"
