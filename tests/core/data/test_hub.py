"""Hub datasets through the real client, against a stand-in for the hub on loopback."""

import pandas
import pytest
from huggingface_hub import constants

from kiln.core.data import hub as hub_module
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from support.hub import COMMITS, OUTAGES, TOKEN, running_hub

CARD = {
    "configs": [
        {"config_name": "en", "data_files": [{"split": name, "path": f"en/{name}-*"} for name in ("train", "test")]},
        {"config_name": "de", "data_dir": "de"},
    ]
}


def parquet(*texts):
    return pandas.DataFrame({"text": texts}).to_parquet()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = {
        "README.md": b"not data",
        "data/train-00000-of-00002-4746b878.parquet": parquet("one", "two"),
        "data/train-00001-of-00002-4746b878.parquet": parquet("three"),
        "data/test-00000-of-00001.parquet": parquet("held out"),
    }
    with running_hub(files, tmp_path, monkeypatch) as server:
        yield server


def test_the_whole_train_split_is_sampled(hub, tokenizer):
    samples = draw_samples(resolve_source("acme/texts"), tokenizer, count=3, max_tokens=16)
    assert sorted(map(tokenizer.decode, samples.tokens)) == ["<s>one", "<s>three", "<s>two"]
    assert len(hub.downloads) == 2


def test_files_are_fetched_late_once_and_at_the_commit(hub, read):
    fingerprints = {resolve_source(f"acme/texts{end}").fingerprint() for end in ("", "@main", "@v1", "#split=test")}
    assert len(fingerprints) == 3
    assert not hub.downloads
    assert read("acme/texts@v1#split=test") == read("acme/texts@v1#split=test") == ["held out"]
    assert hub.downloads == [(COMMITS["v1"], "data/test-00000-of-00001.parquet")]


@pytest.mark.parametrize(
    ("files", "options", "rows"),
    [
        (["all.txt"], "", ["all.txt"]),
        (["my_train.txt", "dev.txt"], "", ["my_train.txt"]),
        (["my_train.txt", "dev.txt"], "#split=validation", ["dev.txt"]),
        (["my_train.txt", "extra/a.txt"], "#files=extra/*", ["extra/a.txt"]),
    ],
)
def test_splits_are_found_by_name(files, options, rows, hub, read):
    hub.files = {name: name.encode() for name in files}
    assert read(f"acme/texts{options}") == rows


def test_the_card_declares_configs(hub, read, refusal):
    hub.card, hub.files = CARD, {name: name.encode() for name in ("en/train-0.txt", "en/test-0.txt", "de/all.txt")}
    assert "several configs. Add #config=NAME with one of: en, de" in refusal("acme/texts")
    assert read("acme/texts#config=en") == ["en/train-0.txt"]
    assert read("acme/texts#config=en,split=test") == ["en/test-0.txt"]
    assert read("acme/texts#config=de") == ["de/all.txt"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("acme/absent", "the Hugging Face hub has no such dataset"),
        ("acme/texts@v9", "has no revision v9"),
        ("acme/texts#split=dev", "one of: test, train"),
        ("acme/texts#config=en", "has no config named en"),
        ("acme/texts#files=*.csv", "no data files that match *.csv"),
    ],
)
def test_a_bad_name(source, message, hub, refusal):
    assert message in refusal(source)


def test_a_gated_dataset_needs_the_right_token(hub, read, refusal):
    hub.token = "hf_another"
    message = refusal("acme/texts")
    assert "is gated" in message
    assert TOKEN not in message
    hub.token = TOKEN
    assert read("acme/texts") == ["one", "two", "three"]


def test_a_script_is_not_run(hub, refusal):
    hub.files = {"texts.py": b"print()"}
    assert "not scripts" in refusal("acme/texts")
    assert not hub.downloads


def test_a_large_dataset_is_refused_before_any_download(hub, refusal, monkeypatch):
    monkeypatch.setattr(hub_module, "DOWNLOAD_LIMIT_BYTES", 100)
    assert "acme/texts#files=data/train-00000" in refusal("acme/texts")
    assert not hub.downloads


def test_a_failed_download_names_the_file_but_no_url(hub, refusal):
    hub.files, hub.broken = {"all.txt": b"one"}, ["all.txt"]
    message = refusal("acme/texts")
    assert "Cannot download all.txt of the dataset acme/texts" in message
    assert "://" not in message


def test_offline_the_message_offers_a_folder(hub, refusal, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "download the dataset and name its folder" in refusal("acme/texts")


@pytest.mark.parametrize("outage", OUTAGES)
def test_a_dataset_that_was_read_needs_no_hub(outage, hub, read, refusal, monkeypatch):
    hub.card, hub.files = CARD, {"en/train-0.txt": b"one", "en/test-0.txt": b"two"}
    assert read("acme/texts#config=en") == ["one"]
    OUTAGES[outage](hub, monkeypatch)
    assert read("acme/texts#config=en") == ["one"]
    assert "cannot be asked" in refusal("acme/texts@v1#config=en")
