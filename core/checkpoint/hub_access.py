"""Ask the Hugging Face hub about a model or dataset, and tell its refusal from its absence."""

import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError, HFValidationError

Answer = TypeVar("Answer")

LOOKUP_TIMEOUT_SECONDS = 20
RETRY_SECONDS = (1.0, 3.0)
BUSY_STATUSES = (408, 429, *range(500, 600))


def ask(question: Callable[[], Answer]) -> Answer:
    """Call the hub, and again after a pause while it is busy."""
    for pause in RETRY_SECONDS:
        try:
            return question()
        except HfHubHTTPError as error:
            if is_refusal(error):
                raise
        time.sleep(pause)
    return question()


def is_refusal(error: Exception) -> bool:
    """Whether the hub said no. Any other error is no answer: their types differ with the client's HTTP library."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code not in BUSY_STATUSES
    return isinstance(error, HFValidationError)
