"""Where the reference runs that scores the tokens of a server without logprobs: at a URL, or on this host's CPU."""

import os

from kiln.core.errors import InputError
from kiln.core.evaluation.connection import Endpoint, connect
from kiln.core.evaluation.remote_reference import URL_VARIABLE, check_reference, reference_url
from kiln.serving.backends import REFERENCE_BACKEND, Engine, find_engine
from kiln.serving.gaudi.flat_states import spare_if_unmended


def connect_reference(url: str, context: int) -> Endpoint:
    """A server that can score that many tokens. The caller closes its client."""
    try:
        endpoint = connect(url, None, None, os.environ.get("VLLM_API_KEY"))
    except InputError as error:
        raise InputError(f"The reference at {URL_VARIABLE} cannot be used. {error}") from None
    try:
        spare_if_unmended(endpoint)
        check_reference(endpoint, context)
    except BaseException:
        endpoint.client.close()
        raise
    return endpoint


def reference_engine() -> Engine:
    try:
        return find_engine(REFERENCE_BACKEND, None, 1)
    except InputError as error:
        raise InputError(
            f"A server without logprobs needs a reference. Name one with --reference-url, or let Kiln serve it: {error}"
        ) from None


def check_reference_here(context: int) -> None:
    """Refuse a host that has no reference, before hours go into preparing."""
    if url := reference_url():
        connect_reference(url, context).client.close()
    else:
        reference_engine()
