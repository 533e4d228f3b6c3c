"""Images in chats: where a message has them, their pixels, and the tokens that stand for them."""

import base64
import io
import mimetypes
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from kiln.core.checkpoint.files import has_processor
from kiln.core.data.cells import as_list, as_object
from kiln.core.data.chats import RowError
from kiln.core.errors import InputError

KINDS = ("image_url", "input_image", "image")  # of a part, in Chat Completions, Responses, and Messages
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_IMAGE_BYTES, MAX_PIXELS = 24_000_000, 100_000_000
MOST_TOKENS = 32_768  # of a prompt with images, which cannot be cut
LEAST_REPLY_TOKENS = 64


class Pictured(list[int]):
    """The tokens of a sample with images, and what its prompt was made from. A slice of it is only tokens."""

    def __init__(self, tokens: Iterable[int], text: str, images: Sequence[str], prompt: int) -> None:
        """`text` has one placeholder for each of the `images`, which are data URLs. `prompt` counts its tokens."""
        super().__init__(tokens)
        self.text, self.images, self.prompt = text, tuple(images), prompt

    def inputs(self, processor: Any) -> dict[str, Any]:
        """What transformers' model takes for it."""
        import torch

        found = _process(processor, self.text, self.images)
        found.pop("attention_mask", None)
        for name in [name for name in found if name.endswith("type_ids")]:  # a reply's tokens are text
            found[name] = torch.nn.functional.pad(found[name], (0, len(self) - self.prompt))
        return found | {"input_ids": torch.tensor([self])}


def cut_sample(tokens: Sequence[int], most: int) -> list[int]:
    """At most that many tokens. A sample with images keeps its whole prompt, and the start of its reply."""
    if not isinstance(tokens, Pictured):
        return list(tokens[:most])
    return Pictured(tokens[: max(most, tokens.prompt + LEAST_REPLY_TOKENS)], tokens.text, tokens.images, tokens.prompt)


def pictured(processor: Any, text: str, images: Sequence[str]) -> Pictured:
    try:
        tokens = _process(processor, text, images)["input_ids"][0].tolist()
    except RowError:
        raise
    except Exception as error:  # each processor has checks of its own
        raise RowError("the model's processor refuses its images", quote=str(error)) from None
    if len(tokens) > MOST_TOKENS:
        raise RowError(f"with its images it has over {MOST_TOKENS:,} tokens")
    return Pictured(tokens, text, images, len(tokens))


def references(content: Any) -> list[list[Any]]:
    """Each image of a message: how many of its texts come before it, and its address."""
    found, texts = [], 0
    for part in as_list(content):
        if as_object(part).get("type") not in KINDS:
            texts += isinstance(part, str) or as_object(part).get("text") is not None
        elif (source := as_object(part.get("source"))).get("type") == "base64":
            found.append([texts, f"data:{source.get('media_type')};base64,{source.get('data')}"])
        else:
            given = next((part[key] for key in ("image_url", "image", "url", "path") if part.get(key)), source)
            found.append([texts, str(given.get("url", "") if isinstance(given, dict) else given)])
    return found


def image_file(reference: str, folder: str | None) -> Path | None:
    """The file that it names, if that lies in `folder` or below. A log may name any file or address at all."""
    if not folder or reference.startswith("data:") or not 0 < len(reference) < 255 or "\0" in reference:
        return None
    path = Path(folder, reference.removeprefix("file://")).resolve()
    return path if path.is_relative_to(Path(folder).resolve()) and path.is_file() else None


def as_data_url(reference: str, folder: str | None) -> str | None:
    """None for an image that would have to be fetched."""
    if reference.startswith("data:"):
        return reference
    if (path := image_file(reference, folder)) is None:
        return None
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise RowError(f"it has an image of over {MAX_IMAGE_BYTES // 10**6} MB")
    kind = mimetypes.guess_type(path)[0] or "image/png"
    return f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"


@lru_cache(maxsize=2)
def load_processor(folder: Path) -> Any:
    """None for a model that takes no images."""
    if not has_processor(folder):
        return None
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # as many types as there are processors
        detail = " ".join(str(error).split())[:300]
        raise InputError(
            f"The model's image processor cannot be loaded ({detail}). Install what it needs, or copy the model's own "
            "preprocessor_config.json into its folder."
        ) from None


def _process(processor: Any, text: str, images: Sequence[str]) -> dict[str, Any]:
    opened = [*map(_open, images)]
    return dict(processor(text=[text], images=[opened], add_special_tokens=False, return_tensors="pt"))


def _open(data_url: str) -> Any:
    """Upright, and on white where it is transparent, as vLLM reads it."""
    from PIL import Image, ImageOps

    try:
        image: Any = Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2])), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise RowError(f"it has an image of over {MAX_PIXELS // 10**6} million pixels")
        image = ImageOps.exif_transpose(image).convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise RowError(f"it has an image that is damaged, or none of {', '.join(FORMATS)}") from None
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
