"""The real Granite MoE in FP8. The test downloads its 2.7 GB from the hub, once."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from support.bundles import make_bundle

pytestmark = [pytest.mark.slow, pytest.mark.extended]
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CALIBRATION = (
    "Rivers carry sand to the sea, where waves pile it into long beaches.\n\ndef area(r):\n    return 3.14 * r**2"
)
ANSWERS = {
    "The capital of France is Paris, and the capital of Italy is": " Rome",
    "Monday, Tuesday, Wednesday, Thursday,": " Friday, Saturday",
    "1, 2, 3, 4, 5, 6,": " 7, 8, 9, 10",
}


def test_it_still_knows_its_facts(serve, tmp_path):
    try:
        source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    except OSError as error:
        pytest.skip(f"the hub does not give {MODEL}: {type(error).__name__}")
    tokenizer = AutoTokenizer.from_pretrained(source)
    bundle = make_bundle(source, tmp_path / "bundle", samples=[tokenizer.encode(CALIBRATION)])
    served = serve(bundle, [{"prompt": tokenizer.encode(text), "max_tokens": 14, "temperature": 0} for text in ANSWERS])
    for file in bundle.glob("*.safetensors"):
        file.unlink()  # pytest keeps its last few temporary folders
    for answer, expected in zip(served.rounds[0], ANSWERS.values(), strict=True):
        assert tokenizer.decode(answer["tokens"]).startswith(expected)
    assert served.replayed and "Fp8Experts" in served.log
