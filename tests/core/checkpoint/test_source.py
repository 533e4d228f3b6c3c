import pytest

from kiln.core.checkpoint.source import ModelSource, model_label

COMMIT = "a" * 40


@pytest.mark.parametrize(
    ("model", "label"),
    [
        ("acme/bot", "acme/bot"),
        (f"/cache/hub/models--acme--bot-1.5/snapshots/{COMMIT}", "acme/bot-1.5"),
        (f"models--gpt2/snapshots/{COMMIT}/", "gpt2"),
        (f"/models/bot/snapshots/{COMMIT}", f"/models/bot/snapshots/{COMMIT}"),
    ],
)
def test_a_snapshot_in_a_cache_is_called_by_its_hub_id(model, label):
    assert model_label(model) == ModelSource(model, None).label == label
