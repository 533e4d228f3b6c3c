"""A rerun does again only what depends on a change, or what was damaged."""

import pytest

from kiln.core.disk.files import folder_sha256
from support.edits import editing_tensors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]


@pytest.fixture
def rerun(prepare, own_source, texts, tmp_path):
    """Has run once. Each call gives the stages that worked again."""
    source = own_source()

    def rerun(**keys):
        base = {"data__source": str(texts), "output": str(tmp_path / "bundle")}
        stages = prepare(source, **base | keys).stages
        return [name for name, stage in stages.items() if not stage.cached and name not in ("plan", "verify")]

    assert rerun() == ["checkpoint", "dataset", "measure", "scales", "prepare"]
    return rerun


def test_a_changed_recipe(rerun):
    assert rerun(gate__min_top1_agreement=0.1, measure__batch_size=1) == []
    assert rerun(serving__tp=2) == ["prepare"]
    assert rerun(target="gaudi3") == ["scales", "prepare"]
    assert rerun(data__samples=3) == ["dataset", "measure", "scales", "prepare"]


def test_changed_files(rerun, texts, tmp_path):
    with editing_tensors(tmp_path / "llama") as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"][0, 0] = 1
    assert rerun() == ["checkpoint", "measure", "scales", "prepare"]
    texts.write_bytes(texts.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert rerun() == ["dataset"]  # the same tokens
    texts.write_text(texts.read_text("utf-16").replace("a", "b"))
    assert rerun() == ["dataset", "measure", "scales", "prepare"]


def test_damaged_files(rerun, home, tmp_path):
    whole = folder_sha256(tmp_path / "bundle")
    newest = max(home.cache.glob("measure/*/statistics.safetensors"), key=lambda path: path.stat().st_mtime_ns)
    for path in (newest, tmp_path / "bundle" / "model.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + b"\x7e")
    assert rerun() == ["measure", "prepare"]
    assert folder_sha256(tmp_path / "bundle") == whole


def test_a_damaged_manifest_under_kiln_home(run_release):
    manifest = run_release(until="prepare", name="damaged").bundle / "manifest.json"
    whole = manifest.read_bytes()
    manifest.write_bytes(whole[: len(whole) // 2])
    assert not run_release(until="prepare", name="damaged").stages["prepare"].cached
    assert manifest.read_bytes() == whole
