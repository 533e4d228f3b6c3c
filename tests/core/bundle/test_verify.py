import json

import pytest
import torch

from kiln.cli.main import main
from kiln.core.errors import KilnError
from kiln.serving.describe import describe_model
from support.bundles import make_bundle
from support.edits import editing_json, editing_tensors, reseal

K = "model.layers.1.self_attn.k_proj"


@pytest.fixture
def bundle(tiny_source, tmp_path):
    return make_bundle(tiny_source(), tmp_path / "bundle")


@pytest.fixture
def problems(bundle, capsys):
    def verify():
        status = main(["verify", str(bundle), "--json"])
        found = json.loads(capsys.readouterr().out)["problems"]
        assert status == bool(found)
        return "; ".join(found)

    assert verify() == ""
    return verify


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "inc/maxabs_quant_g2.json"])
def test_a_flipped_bit_is_found(bundle, problems, name):
    content = bytearray((bundle / name).read_bytes())
    content[len(content) // 2] ^= 1
    (bundle / name).write_bytes(content)
    assert problems() == f"{name} does not match its hash"


def test_a_flipped_bit_in_the_manifest_is_found(bundle, problems):
    with editing_json(bundle / "manifest.json") as manifest:
        manifest["target"] = "gaudi3"
    assert problems() == "manifest.json does not match its checksum"


def test_an_edited_quant_config_does_not_stop_serving(bundle):
    with editing_json(bundle / "inc" / "maxabs_quant_g2.json") as config:
        config["dump_stats_path"] = "/moved/g2/inc_output"
    assert describe_model(bundle, "model", None, [], check_files=True).prepared
    (bundle / "added_tokens.json").write_text("{}")
    with pytest.raises(KilnError, match=r"added_tokens\.json is not in the manifest"):
        describe_model(bundle, "model", None, [], check_files=True)


def test_a_missing_file_and_a_stray_shard_are_found(bundle, problems):
    (bundle / "tokenizer.json").rename(bundle / "extra.safetensors")
    assert problems() == "tokenizer.json is missing; extra.safetensors is not in the manifest"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (f"{K}.input_scale", torch.zeros(1), "not a positive, finite number"),
        (f"{K}.weight_scale", torch.full([1], torch.nan), "not a positive, finite number"),
        (f"{K}.weight_scale", torch.full([1], 0.5), "not aligned on Gaudi 2"),
        (f"{K}.input_scale", torch.full([1], 16.0), "are fused, but differ in input_scale"),
        (f"{K}.weight_scale", torch.ones(32, 1), "not F32 [1]"),
        (f"{K}.input_scale", None, "is missing"),
        ("model.layers.0.self_attn.v_scale", None, "v_scale is missing"),
        ("model.norm.weight", None, "model.norm.weight is missing"),
        (f"{K}.weight", torch.full([32, 64], 256.0).to(torch.float8_e4m3fn), "a value above 240"),
        (f"{K}.weight", torch.ones(32, 64), "stored as F32"),
    ],
)
def test_a_bad_tensor_is_found_although_the_hashes_match(bundle, problems, name, value, message):
    with editing_tensors(bundle) as tensors:
        del tensors[name]
        tensors |= {} if value is None else {name: value}
    reseal(bundle)
    assert message in problems()


def test_a_folder_without_a_manifest_is_not_a_bundle(tiny_source, capsys):
    assert main(["verify", str(tiny_source())]) == 2
    assert "is not a bundle" in capsys.readouterr().err


def test_a_later_format_asks_for_an_upgrade(bundle, capsys):
    with editing_json(bundle / "manifest.json") as manifest:
        manifest["format_version"] += 1
    assert main(["verify", str(bundle)]) == 2
    assert "Upgrade Kiln" in capsys.readouterr().err
