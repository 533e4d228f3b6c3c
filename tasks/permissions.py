"""What a run may ask for when it comes from Prefect's form or API, where whoever can reach the server fills it in."""

import os

from prefect.runtime import deployment, flow_run

from kiln.core.errors import InputError
from kiln.core.recipe import Recipe
from kiln.serving.flags import flag_name

ALLOW_VARIABLE = "KILN_ALLOW_CODE"
# A list of what is known to be harmless: vLLM has many flags that load code, and takes any prefix of a flag's name.
HARMLESS_FLAGS = frozenset(
    f"--{prefix}{name}"
    for prefix in ("", "no-")
    for name in (
        *("enforce-eager", "async-scheduling", "enable-prefix-caching", "enable-chunked-prefill", "disable-log-stats"),
        *("gpu-memory-utilization", "max-num-batched-tokens", "block-size", "seed", "max-logprobs"),
        *("num-gpu-blocks-override", "kv-cache-memory-bytes", "disable-sliding-window", "long-prefill-token-threshold"),
    )
)


def is_from_a_deployment() -> bool:
    """Subflows count as their parent does."""
    return bool(deployment.id or flow_run.parent_deployment_id)


def check_permitted(recipe: Recipe) -> None:
    if not is_from_a_deployment() or os.environ.get(ALLOW_VARIABLE) == "1":
        return
    flags = (flag_name(word) for word in recipe.serving.extra_flags if word.startswith("-"))
    if refused := [flag for flag in flags if flag not in HARMLESS_FLAGS]:
        raise InputError(
            f"serving.extra_flags has {refused[0]}, and from Prefect only flags that cannot run code are taken. "
            f"Remove it, or have the operator start `kiln up --allow-code` (for workers: {ALLOW_VARIABLE}=1)."
        )
