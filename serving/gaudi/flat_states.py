"""Spare a server that Kiln did not mend the requests that would kill it.

Before vllm-gaudi 0.33, a request for a prompt's logprobs ends the engine of a model whose hidden states are flat.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from kiln.core.checkpoint.source import locate_model
from kiln.core.disk.home import Home, find_home
from kiln.core.disk.in_use import held_in_use, is_in_use
from kiln.core.errors import KilnError
from kiln.core.evaluation.client import PROMPT_LOGPROBS
from kiln.core.evaluation.connection import Endpoint
from kiln.serving.gaudi.quirks import has_quirk
from kiln.serving.process.ports import LOOPBACK

FLAT_MODEL_TYPES = frozenset(
    {"qwen3_moe", "qwen3_5_moe", "granitemoe", "glm4_moe", "gemma4"}  # the plugin flattens their input
    | {"deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "deepseek_v41", "kimi_k2"}  # their experts do
)


def spare_if_unmended(endpoint: Endpoint) -> None:
    """Withhold prompt logprobs, unless its version, its model or Kiln's add-on is known to make them safe."""
    # A server does not say whether it runs on a Gaudi. The plugin's releases have the numbers of vLLM's.
    if _is_mended(endpoint.client.url) or not has_quirk("flat_states", version := endpoint.client.version()):
        return
    types = _model_types(endpoint)
    if (flat := sorted(types & FLAT_MODEL_TYPES)) or not types:
        model = f"a model of the type {flat[0]}" if flat else "a model of an unknown type"
        engine = f"vLLM {version}" if version else "an unknown engine"
        endpoint.client.withhold(
            PROMPT_LOGPROBS,
            f"{endpoint.model} is {model} on {engine}, and a request for a prompt's logprobs kills most mixtures of "
            "experts on vllm-gaudi before 0.33. If that cannot happen here, give `kiln bench` --logprobs safe.",
        )


@contextmanager
def announced_as_mended(home: Home, port: int) -> Iterator[None]:
    """Tell `kiln bench` on this host that the server on this port has Kiln's add-on, while this process lives."""
    (folder := _claim(home, port)).mkdir(parents=True, exist_ok=True)
    with held_in_use(folder):
        yield


def _is_mended(url: str) -> bool:
    address = httpx.URL(url)
    is_here = address.host in (LOOPBACK, "localhost") and address.path == "/"
    return bool(is_here and address.port and is_in_use(_claim(find_home(), address.port)))


def _claim(home: Home, port: int) -> Path:
    return home.cache / "mended" / str(port)


def _model_types(endpoint: Endpoint) -> set[str]:
    """By the config of the model that the server lists, and of the one whose tokenizer is used."""
    types = set()
    for name in filter(None, {endpoint.root, endpoint.tokenizer and endpoint.tokenizer.name_or_path}):
        with suppress(KilnError, OSError, ValueError, KeyError):
            types.add(str(locate_model(str(name)).read_config()["model_type"]))
    return types
