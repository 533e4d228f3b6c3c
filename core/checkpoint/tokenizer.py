"""A checkpoint's tokenizer, with the chat template that a server would apply, wherever the checkpoint keeps it."""

from pathlib import Path
from typing import Any

from kiln.core.checkpoint.files import has_processor, read_json_object
from kiln.core.errors import InputError

TEKKEN = "tekken.json"  # Mistral's own format, whose version implies the template
PROCESSOR_TEMPLATE = "chat_template.json"  # vLLM reads it, and transformers' tokenizers do not
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
REMEDY = "Copy the model's tokenizer.json and tokenizer_config.json into its folder."


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).is_file() for file in (*VOCABULARIES, TEKKEN))


def read_tokenizer(folder: Path, name: str) -> Any:
    has_vocabulary, has_tekken = any((folder / file).is_file() for file in VOCABULARIES), (folder / TEKKEN).is_file()
    if not has_tokenizer(folder):
        raise InputError(f"{name} has no tokenizer. {REMEDY}")
    try:
        tokenizer = _from_transformers_files(folder)
        if has_tekken and not (has_vocabulary and tokenizer.chat_template):
            tokenizer = _from_tekken(folder, tokenizer.chat_template)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"The tokenizer of {name} cannot be loaded ({error}). {REMEDY}") from None
    if has_tekken and not tokenizer.chat_template:
        raise InputError(
            f"The chat template of {name} cannot be derived from its {TEKKEN}. "
            "Upgrade mistral-common, or copy the model's chat_template.jinja into its folder."
        )
    return tokenizer


def _from_transformers_files(folder: Path) -> Any:
    from transformers import AutoTokenizer

    # As vLLM loads it. Otherwise tekken.json selects a class that has no `chat_template`.
    options = {"mistral_format": False} if (folder / TEKKEN).is_file() else {}
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    if (folder / PROCESSOR_TEMPLATE).is_file() and (has_processor(folder) or not tokenizer.chat_template):
        own, processors = tokenizer.chat_template, read_json_object(folder / PROCESSOR_TEMPLATE)["chat_template"]
        # vLLM takes the processor's, unless a chat has tools.
        tokenizer.chat_template = {"default": processors, "tool_use": own} if isinstance(own, str) else processors
    return tokenizer


def _from_tekken(folder: Path, chat_template: str | None) -> Any:
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(folder / TEKKEN), chat_template or None)
    tokenizer.add_bos_token = True  # as mistral-common does for plain text
    tokenizer.name_or_path = str(folder)
    return tokenizer
