"""Start DeepSeek V4 or V4.1 on Gaudi 2 through the launchers of the 1Cat-vLLM-Gaudi fork, which stock vllm-gaudi lacks.

The launchers set their own environment and vLLM's flags, and pass on any flag that they do not know.
"""

import os

from kiln.core.checkpoint.deepseek.prepared import PREPARED
from kiln.core.errors import InputError
from kiln.serving.cpu.settings import TARGET_VARIABLE
from kiln.serving.deployment import Deployment, family_in
from kiln.serving.engine_python import PYTHON_VARIABLE
from kiln.serving.flags import LENGTH_FLAG, flag_value
from kiln.serving.gaudi import add_on
from kiln.serving.gaudi.fork_launchers import LAUNCHERS, Launcher, installed_launchers
from kiln.serving.gaudi.fork_settings import NO_RUNTIME, names_runtime, profile_flags
from kiln.serving.gaudi.launch import site
from kiln.serving.process.ports import LOOPBACK
from kiln.serving.process.server import Launch

SHORT_CONTEXT = 512  # V4 goes no further, and V4.1's default indexer refuses a limit up to here
STOP_GRACE_S = 150  # V4.1's launcher allows vLLM 120


def missing_part(deployment: Deployment) -> str | None:
    """What this host lacks to start the fork on this model."""
    if (family := family_in(deployment.folder)) not in installed_launchers():
        return (
            f"This model needs the fork 1Cat-vLLM-Gaudi, and vLLM's Python has no vllm_gaudi.entrypoints.{family}. "
            f"Set {PYTHON_VARIABLE} to the fork's python, or use --backend cpu."
        )
    return None if LAUNCHERS[family].loads_original or names_runtime(deployment.extra_flags) else NO_RUNTIME


def fork_launch(deployment: Deployment, port: int) -> Launch:
    """The launch, without the Python that runs it."""
    launcher = LAUNCHERS[family := family_in(deployment.folder)]
    check_servable(deployment, launcher)
    folder = deployment.folder if launcher.loads_original else deployment.folder / PREPARED
    command = ["-m", f"vllm_gaudi.entrypoints.{family}", str(folder)]
    command += ["--host", LOOPBACK, "--port", str(port), *deployment.name_flags]
    command += ["--tensor-parallel-size", str(deployment.tp), "--pipeline-parallel-size", str(deployment.pp)]
    if deployment.max_model_len:
        command += ["--max-model-len", str(deployment.max_model_len)]
    if deployment.max_num_seqs:
        command += ["--max-num-seqs", str(deployment.max_num_seqs)]
    command += deployment.parser_flags
    # The launchers refuse another kernel library, and both load FP8 that reaches 448.
    env = dict.fromkeys(("QUANT_CONFIG", "GC_KERNEL_PATH", "VLLM_SCALE_ADJUSTMENT", TARGET_VARIABLE))
    if not launcher.loads_original:
        command += profile_flags(deployment.extra_flags)
        return Launch(command + deployment.extra_flags, env, port, grace_s=STOP_GRACE_S)
    # V4.1's workers name their own cards. V4's need Kiln's add-on for that.
    if allowed := os.environ.get("VLLM_PLUGINS"):
        env["VLLM_PLUGINS"] = f"{allowed},{add_on.NAME}"
    return Launch(command + deployment.extra_flags, env, port, grace_s=STOP_GRACE_S, site=site())


def check_servable(deployment: Deployment, launcher: Launcher) -> None:
    passed_on = flag_value(deployment.extra_flags, LENGTH_FLAG) or ""
    limit = int(passed_on) if passed_on.isdecimal() else deployment.max_model_len or 0
    layouts = " or ".join(f"--tp {tp} --pp {pp}" for tp, pp in launcher.layouts)
    if deployment.inc or deployment.buckets:
        raise InputError("The fork takes neither a QUANT_CONFIG nor a bucket file. Leave them out.")
    if launcher.loads_original:
        if deployment.prepared:
            raise InputError(f"{launcher.note} Serve the original of {deployment.folder}.")
        if limit > SHORT_CONTEXT or (deployment.max_num_seqs or 0) > 1:
            raise InputError(f"The fork serves V4 to one request of up to {SHORT_CONTEXT} tokens. Lower the limits.")
    elif not deployment.prepared or deployment.target != "gaudi2":
        raise InputError(
            "The fork serves V4.1 only from rank files, on Gaudi 2. "
            f"Make them with `kiln run --target gaudi2`, at {layouts}."
        )
    elif 0 < limit <= SHORT_CONTEXT:
        raise InputError(
            f"The fork cannot start V4.1 with a limit of {limit} tokens. Give a {LENGTH_FLAG} above {SHORT_CONTEXT}."
        )
    if (deployment.tp, deployment.pp) not in launcher.layouts or deployment.dp > 1 or deployment.expert_parallel:
        raise InputError(f"The fork serves this model only at {layouts}. Prepare and serve it at those sizes.")
