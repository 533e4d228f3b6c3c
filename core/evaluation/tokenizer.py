"""A model's tokenizer alone, for commands that need neither its weights nor a family that Kiln can quantize."""

from typing import Any

from kiln.core.checkpoint.source import CHAT_TEMPLATES, TOKENIZER_FILES, ModelSource
from kiln.core.errors import InputError


def load_tokenizer(model: ModelSource) -> Any:
    from transformers import AutoTokenizer

    folder = model.download(["config.json", *TOKENIZER_FILES, CHAT_TEMPLATES])
    cure = "Give a model that has its tokenizer.json and tokenizer_config.json."
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        raise InputError(f"{model.model} has no tokenizer. {cure}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"The tokenizer of {model.model} cannot be loaded ({error}). {cure}") from None
