"""The command and environment that start vLLM on a model. A backend's row adds what is its own."""

import logging
import os
import sys
from dataclasses import asdict, replace

from kiln.core.checkpoint.files import has_processor
from kiln.core.choices import Backend
from kiln.core.errors import InputError
from kiln.core.host.accelerators import find_cards
from kiln.serving.backends import BACKENDS
from kiln.serving.deployment import Deployment, config_in, declares_fp8_cache
from kiln.serving.engine_python import engine_versions
from kiln.serving.flags import CACHE_FLAG, flag_value
from kiln.serving.gaudi.buckets.bucket_file import check_within, read_buckets
from kiln.serving.gaudi.fork import fork_launch
from kiln.serving.gaudi.quirks import has_quirk
from kiln.serving.process.ports import LOOPBACK
from kiln.serving.process.server import Launch
from kiln.serving.ranks.entry import LOAD_FORMAT, SWITCH_VARIABLE

log = logging.getLogger(__name__)

CARDS_STOP_GRACE_S = 60  # workers release their cards one by one


def uses_fork(deployment: Deployment, backend: Backend) -> bool:
    return BACKENDS[backend].gaudi_plugin and deployment.loader == "fork"


def build_launch(deployment: Deployment, backend: Backend, port: int) -> Launch:
    if uses_fork(deployment, backend):
        if not BACKENDS[backend].on_cards:
            raise InputError("The fork that serves this model has kernels that only a card runs. Use --backend cpu.")
        launch = fork_launch(deployment, port)
    else:
        launch = _stock_launch(deployment, backend, port)
    # Keep the working folder off the path: a folder there named vllm or kernels would hide the real package.
    if (python := BACKENDS[backend].python()) == sys.executable:
        return replace(launch, command=[python, "-P", *launch.command])
    # Another Python may be 3.10, which has no -P.
    return replace(launch, command=[python, *launch.command], env={**launch.env, "PYTHONSAFEPATH": "1"})


def with_sound_cache(deployment: Deployment, backend: Backend, *, insists: bool) -> Deployment:
    """Fall back to a BF16 cache where an FP8 one would corrupt batches, unless `insists` or vLLM's flag asks."""
    # INC and the fork bring their own attention.
    is_spared = deployment.inc or deployment.loader == "fork"
    insists = insists or flag_value(deployment.extra_flags, CACHE_FLAG) is not None
    if not BACKENDS[backend].gaudi_plugin or deployment.kv_cache != "fp8" or is_spared or insists:
        return deployment
    # A plain checkpoint runs on whatever cards there are. A dry run without any must suit both generations.
    generation = deployment.target if deployment.prepared else cards.generation if (cards := find_cards()) else "gaudi2"
    plugin = engine_versions()["vllm-gaudi"]
    if generation != "gaudi2" or not has_quirk("fp8_cache", plugin):
        return deployment
    log.warning(
        "%s gets a BF16 KV cache in place of its FP8 one: on Gaudi 2, Intel reports corrupt batches with an FP8 cache "
        "before vllm-gaudi 0.33, and %s is installed. Upgrade it, or insist with --kv-cache fp8.",
        deployment.name,
        plugin or "none",
    )
    return replace(deployment, kv_cache="bf16")


def _stock_launch(deployment: Deployment, backend: Backend, port: int) -> Launch:
    spec = BACKENDS[backend]
    command = ["-m", "vllm.entrypoints.cli.main", "serve", str(deployment.folder)]
    command += ["--host", LOOPBACK, "--port", str(port), *deployment.name_flags]
    command += ["--tensor-parallel-size", str(deployment.tp)]
    if deployment.pp > 1:
        command += ["--pipeline-parallel-size", str(deployment.pp)]
    if deployment.dp > 1:
        command += ["--data-parallel-size", str(deployment.dp)]
    if deployment.expert_parallel:
        command.append("--enable-expert-parallel")
    command += spec.flags(deployment) + _cache_flags(deployment) + _limit_flags(deployment, backend)
    command += deployment.parser_flags
    if config_in(deployment.folder).get("vision_config") and not has_processor(deployment.folder):
        command.append("--language-model-only")  # or vLLM would stop for want of one
    # Merely being set, even to nothing, QUANT_CONFIG turns Intel's quantizer on.
    env = {"QUANT_CONFIG": None, **spec.environment(deployment)}
    if deployment.rank_files and not engine_versions(spec.python())["gaudi-kiln"]:
        log.warning("Kiln is not installed where vLLM runs, so workers read the whole checkpoint, not their shares.")
    elif deployment.rank_files:
        command += ["--load-format", LOAD_FORMAT]
        env |= {SWITCH_VARIABLE: "1", "VLLM_PP_LAYER_PARTITION": None}  # the files follow vLLM's own partition
        if allowed := env.get("VLLM_PLUGINS") or os.environ.get("VLLM_PLUGINS"):
            env["VLLM_PLUGINS"] = f"{allowed},{LOAD_FORMAT}"
    launch = Launch(command + deployment.extra_flags, env, port, site=spec.site())
    return replace(launch, grace_s=CARDS_STOP_GRACE_S) if spec.on_cards else launch


def _cache_flags(deployment: Deployment) -> list[str]:
    """Name a BF16 cache where the checkpoint declares FP8: vLLM's default, auto, follows the checkpoint."""
    is_open = deployment.kv_cache == "bf16" and not flag_value(deployment.extra_flags, CACHE_FLAG)
    return [CACHE_FLAG, "bfloat16"] if is_open and declares_fp8_cache(deployment.folder) else []


def _limit_flags(deployment: Deployment, backend: Backend) -> list[str]:
    """Each limit once: the user's flags win over the deployment's limits, and those over a bucket file's."""
    stated = read_buckets(deployment.buckets)[1] if deployment.buckets and BACKENDS[backend].gaudi_plugin else None
    limits = asdict(stated) if stated else {}
    limits |= {name: value for name in ("max_model_len", "max_num_seqs") if (value := getattr(deployment, name))}
    if stated:
        check_within(stated, deployment.max_model_len, deployment.max_num_seqs, deployment.extra_flags)
    flags = {f"--{name.replace('_', '-')}": str(value) for name, value in limits.items()}
    return [word for pair in flags.items() if not flag_value(deployment.extra_flags, pair[0]) for word in pair]
