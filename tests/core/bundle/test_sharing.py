"""A bundle may be given to others: it names nothing private, and its card is its owner's."""

import json
import shutil

import pytest

from kiln.core.bundle.manifest import SourceRecord, read_manifest
from kiln.core.bundle.model_card import write_card
from kiln.core.bundle.verify import find_problems
from kiln.core.bundle.writing import holds_build
from support.bundles import make_bundle
from support.deepseek_models import make_rank_bundle
from support.edits import editing_json

PRIVATE = "acme-merger"


@pytest.mark.parametrize("kind", ["compressed-tensors", "rank-files"])
def test_no_file_names_the_checkpoints_folder(tiny_source, deepseek, tmp_path, kind):
    is_v4 = kind == "rank-files"
    source = shutil.copytree(deepseek.source("v41").folder if is_v4 else tiny_source(), tmp_path / PRIVATE)
    with editing_json(source / "config.json") as config:
        config |= {"_name_or_path": str(source), "notes": [{"base_model_name_or_path": PRIVATE, "kept": 1}]}
    with editing_json(source / "tokenizer_config.json") as config:
        config |= {"name_or_path": PRIVATE, "tokenizer_file": f"{PRIVATE}/tokenizer.json"}
    bundle = (make_rank_bundle if is_v4 else make_bundle)(source, tmp_path / "bundle", address=None)

    files = [path for path in bundle.rglob("*") if path.is_file() and path != bundle / "manifest.json"]
    assert [path for path in files for text in (PRIVATE, str(tmp_path)) if text.encode() in path.read_bytes()] == []
    assert json.loads((bundle / "config.json").read_text())["notes"] == [{"kept": 1}]
    assert find_problems(bundle) == []


def test_the_card_may_be_edited_or_deleted_and_an_edit_outlives_the_bundle(tiny_source, tmp_path):
    bundle = make_bundle(tiny_source(), tmp_path / "bundle")
    card = make_bundle(tiny_source(), bundle, "gaudi3") / "README.md"
    assert "Gaudi 3" in card.read_text()
    card.write_text("Ours")
    assert find_problems(bundle) == [] and holds_build(bundle, "key")
    for target in ("gaudi2", "gaudi3"):
        assert read_manifest(make_bundle(tiny_source(), bundle, target)).target == target and card.read_text() == "Ours"
    card.unlink()
    assert find_problems(bundle) == [] and holds_build(bundle, "key")


def test_the_card_shows_a_hub_id_as_plain_text(tiny_source, tmp_path):
    manifest = read_manifest(make_bundle(tiny_source(), tmp_path / "bundle"))
    source = SourceRecord(model="org/<img src=x>`|\n", revision="abc", files={})
    write_card(tmp_path, manifest.model_copy(update={"source": source}), "", "FP8", {}, "")
    card = (tmp_path / "README.md").read_text()
    assert "| Source | org/&#60;img src&#61;x&#62;&#96;&#124;&#10; at abc |" in card and "<" not in card
