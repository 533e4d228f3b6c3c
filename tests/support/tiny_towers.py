"""Tiny vision towers and processors, for the families that take images."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy
import transformers as hf
from PIL import Image

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
VIT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VIT = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
PIXELS = {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}


@dataclass(frozen=True)
class Tower:
    vision: dict
    tokens: dict  # the config's key for its id, or the tokenizer's for its text -> a special token
    image: str  # what the template writes for one
    processor: Callable  # takes the tokenizer
    outer: tuple = ()  # further entries of the config


def _qwen_2(tokenizer):
    parts = hf.Qwen2VLImageProcessor(size=dict(PIXELS)), tokenizer, hf.Qwen2VLVideoProcessor(size=dict(PIXELS))
    return hf.Qwen2_5_VLProcessor(*parts)


def _qwen_3(tokenizer):
    images = hf.Qwen2VLImageProcessor(size=dict(PIXELS), patch_size=16)
    return hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(size=dict(PIXELS), patch_size=16))


def _gemma_4(tokenizer):
    images = hf.Gemma4ImageProcessor(max_soft_tokens=70)
    return hf.Gemma4Processor(hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor())


_QWEN_3 = Tower(QWEN_VIT | {"num_position_embeddings": 16}, QWEN_TOKENS, QWEN_IMAGE, _qwen_3)
_DEEPSTACK = Tower(_QWEN_3.vision | {"deepstack_visual_indexes": [0]}, QWEN_TOKENS, QWEN_IMAGE, _qwen_3)
TOWERS = {
    "qwen2_5_vl": Tower(QWEN_VIT | {"fullatt_block_indexes": [1]}, QWEN_TOKENS, QWEN_IMAGE, _qwen_2),
    "qwen3_vl": _DEEPSTACK,
    "qwen3_vl_moe": _DEEPSTACK,
    "qwen3_5": _QWEN_3,
    "qwen3_5_moe": _QWEN_3,
    "gemma3": Tower(
        VIT | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
        {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>", "image_token_index": "<soft>"}
        | {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<soft>"}
        | {f"line{count}": "\n" * count for count in range(1, 5)},  # vLLM looks for these
        "<start_of_image>",
        lambda tokenizer: hf.Gemma3Processor(
            hf.Gemma3ImageProcessor(size={"height": 56, "width": 56}), tokenizer, image_seq_length=4
        ),
        (("mm_tokens_per_image", 4),),
    ),
    "gemma4": Tower(
        VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256, "default_output_length": 70},
        {"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>"}
        | {"video_token_id": "<|video|>", "audio_token_id": "<|audio|>", "audio_token": "<|audio|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>"}
        | {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"},
        "<|image|>",
        _gemma_4,
    ),
    "mistral3": Tower(
        VIT | {"model_type": "pixtral", "head_dim": 16, "image_size": 56, "patch_size": 14},
        {"image_token_index": "[IMG]", "break": "[IMG_BREAK]", "end": "[IMG_END]"},
        "[IMG]",
        lambda tokenizer: hf.PixtralProcessor(
            hf.PixtralImageProcessor(size={"longest_edge": 56}, patch_size=14), tokenizer, 14, spatial_merge_size=2
        ),
    ),
    "llama4": Tower(
        VIT
        | {"image_size": 56, "intermediate_size": 128, "vision_output_dim": 48}
        | {"projector_input_dim": 48, "projector_output_dim": 48},
        {"boi_token_index": "<|image_start|>", "eoi_token_index": "<|image_end|>", "image_token_index": "<|patch|>"}
        | {"whole": "<|image|>", "x": "<|tile_x_separator|>", "y": "<|tile_y_separator|>"},
        "<|image|>",
        lambda tokenizer: hf.Llama4Processor(
            hf.Llama4ImageProcessor(size={"height": 56, "width": 56}, max_patches=4), tokenizer, chat_template=None
        ),
    ),
    "idefics3": Tower(
        VIT | {"image_size": 64, "patch_size": 16},
        {"image_token_id": "<image>", "around": "<fake_token_around_image>", "end": "<end_of_utterance>"}
        | {"global": "<global-img>"}
        | {f"{row}{column}": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)},
        "<image>",
        lambda tokenizer: hf.Idefics3Processor(
            hf.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64}), tokenizer, 4
        ),
        (("pad_token_id", None),),
    ),
}


def with_image_tokens(family, text_config, tokenizer):
    """The whole model's config. The tokenizer gains the family's special tokens, and a template for images."""
    tower = TOWERS[family]
    tokenizer.add_tokens(list(dict.fromkeys(tower.tokens.values())), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(
        {key: one for key, one in tower.tokens.items() if key.endswith("_token")}
    )
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, TEMPLATE.replace("IMAGE", tower.image)
    ids = {key: tokenizer.convert_tokens_to_ids(one) for key, one in tower.tokens.items() if "_token_" in key}
    return {"text_config": text_config, "vision_config": dict(tower.vision), **ids, **dict(tower.outer)}


def save_processor(family, tokenizer, folder):
    processor = TOWERS[family].processor(tokenizer)
    processor.chat_template = tokenizer.chat_template
    processor.save_pretrained(folder)


def picture(seed=0, size=(96, 64), kind="PNG"):
    """The file of a random image."""
    pixels = numpy.random.default_rng(seed).integers(256, size=(size[1] // 8, size[0] // 8, 3), dtype=numpy.uint8)
    Image.fromarray(pixels).resize(size).save(file := io.BytesIO(), kind)
    return file.getvalue()


def data_url(seed=0, **options):
    return f"data:image/png;base64,{base64.b64encode(picture(seed, **options)).decode()}"


def asking_about(*addresses, text="What is this?"):
    """A request of Chat Completions."""
    images = [{"type": "image_url", "image_url": {"url": address}} for address in addresses]
    return {"model": "m", "messages": [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]}
