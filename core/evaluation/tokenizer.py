"""A model's tokenizer alone, for commands that need neither its weights nor a family that Kiln can quantize."""

from typing import Any

from kiln.core.checkpoint.files import CHAT_TEMPLATES, TOKENIZER_FILES
from kiln.core.checkpoint.source import ModelSource
from kiln.core.checkpoint.tokenizer import read_tokenizer


def load_tokenizer(model: ModelSource) -> Any:
    return read_tokenizer(model.download(["config.json", *TOKENIZER_FILES, CHAT_TEMPLATES]), model.model)
