"""What a source's model card says of its licence and its base model."""

import re
from contextlib import suppress
from pathlib import Path

import yaml
from huggingface_hub import hf_hub_download

from kiln.core.checkpoint.source import ModelSource
from kiln.core.disk.text import read_text
from kiln.core.recipe import LICENCE_PATTERN

MOST_BYTES = 1 << 20
# A trainer may write a folder as the base model, and a folder's name is private.
FORMS = {"license": LICENCE_PATTERN, "license_name": LICENCE_PATTERN, "base_model": r"\w[\w.-]*/\w[\w.-]*"}


def read_card(source: ModelSource) -> dict[str, str]:
    """An adapter's card comes before its base's. A card that cannot be had or read says nothing."""
    stated = read_card(source.base) if source.base else {}
    with suppress(Exception):  # the hub's errors differ with its HTTP library
        path = (
            Path(hf_hub_download(source.model, "README.md", revision=source.commit))
            if source.commit
            else source.download(["README.md"]) / "README.md"
        )
        header = re.match(r"\s*---\s*\n(.*?)\n---", read_text(path, MOST_BYTES), re.DOTALL)
        for key, value in yaml.safe_load(header[1]).items() if header else ():
            value = value[0] if isinstance(value, list) and len(value) == 1 else value
            if key in FORMS and isinstance(value, str) and re.fullmatch(FORMS[key], value) and not Path(value).exists():
                stated[key] = value
    return stated
