"""Whole releases of the families that have no checked nodes, and of one that has no row, with the default preset."""

import json
from pathlib import Path

import pytest

from kiln.core.bundle.manifest import read_manifest
from kiln.core.checkpoint.files import PROCESSOR_FILES
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.evaluation.pictured import NOT_JUDGED
from kiln.core.models.families import FAMILIES
from support.edits import put_experts_in_mxfp4
from support.tiny_models import WINDOWED, WITH_NODES, family_cases, save_tiny_model
from support.tiny_towers import TOWERS, asking_about, data_url, picture

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]
OTHERS = [family for family in FAMILIES if family not in WITH_NODES]
KEYS = {"quantization__preset": "tuned", "gate__max_engine_error": 4, "benchmark__max_samples": 16}


def chats_with_images(folder, count=24):
    """Half hold their image, and half name a file."""
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.png").write_bytes(picture(number))
    chats = [asking_about(f"{n}.png" if n % 2 else data_url(n), text=f"Is it number {n}?") for n in range(count)]
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return str(folder / "chats.jsonl")


@pytest.mark.parametrize("family", family_cases(among=[*OTHERS, "starcoder2"], quick=["qwen3_5"]))
def test_every_family_passes(run_release, family, tmp_path):
    source = save_tiny_model(tmp_path / family, family)
    data = {"data__source": chats_with_images(tmp_path / "data")} if family in TOWERS else {}
    outcome = run_release(source, name=tmp_path.name, **KEYS, **data)
    assert outcome.passed and outcome.release, outcome.reasons
    assert set(outcome.figures.findings.engine_errors) == {"prompts", "decoding"}
    bundle = Path(outcome.bundle)
    assert not (bundle / "inc").exists() and "No `inc/` files" in (bundle / "README.md").read_text()
    if family in TOWERS:
        checks = {check.name for check in read_manifest(bundle).verification.checks}
        assert "with images, KL" in checks and NOT_JUDGED not in outcome.figures.findings.notes
        assert all((bundle / name).exists() == (source / name).exists() for name in PROCESSOR_FILES)
        in_fp8 = [name for name, info in TensorFiles(bundle).info.items() if info.dtype == "F8_E4M3"]
        assert in_fp8 and not [name for name in in_fp8 if "vis" in name or "projector" in name]


@pytest.mark.extended
def test_gpt_oss_passes_from_mxfp4(run_release, own_source, tmp_path):
    put_experts_in_mxfp4(source := own_source("gpt_oss"))
    outcome = run_release(source, name=tmp_path.name, **KEYS)
    assert outcome.passed and set(outcome.figures.findings.engine_errors) == {"prompts", "decoding"}, outcome.reasons


@pytest.mark.extended
def test_without_images_or_a_processor_the_run_says_that_vision_was_not_judged(run_release, own_source, tmp_path):
    source = own_source("idefics3")
    for name in PROCESSOR_FILES:
        (source / name).unlink(missing_ok=True)
    outcome = run_release(source, name=tmp_path.name)
    assert outcome.passed and NOT_JUDGED in outcome.figures.findings.notes


@pytest.mark.extended
def test_ministral_is_released_as_the_mistral_that_vllm_serves(run_release, tmp_path):
    source = save_tiny_model(tmp_path / "ministral", "ministral", **WINDOWED)
    outcome = run_release(source, name=tmp_path.name, **KEYS)
    assert outcome.passed and set(outcome.figures.findings.engine_errors) == {"prompts", "decoding"}
