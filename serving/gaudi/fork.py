"""Start DeepSeek V4 or V4.1 on Gaudi 2 through the launchers of the 1Cat-vLLM-Gaudi fork, which stock vllm-gaudi lacks.

The launchers set their own environment and vLLM's flags, and pass on any flag that they do not know.
"""

from dataclasses import dataclass

from kiln.core.checkpoint.deepseek.prepared import PREPARED
from kiln.core.errors import InputError
from kiln.serving.cpu.settings import TARGET_VARIABLE
from kiln.serving.deployment import Deployment, family_in
from kiln.serving.process.ports import LOOPBACK
from kiln.serving.process.server import Launch

SHORT_CONTEXT = 512  # V4's limit. Up to here V4.1 takes another path, which serves one request in one block.
STOP_GRACE_S = 150  # V4.1's launcher allows vLLM 120


@dataclass(frozen=True)
class Launcher:
    layouts: tuple[tuple[int, int], ...]  # tensor and pipeline parallel sizes
    loads_original: bool  # the published checkpoint; if not, a bundle's rank files
    note: str


LAUNCHERS = {  # by model_type, which also names the fork's entry point
    "deepseek_v4": Launcher(
        ((2, 1),), True, "The fork's V4 launcher loads the published checkpoint, and converts it at every start."
    ),
    "deepseek_v41": Launcher(
        ((4, 1), (2, 2)),
        False,
        "Kiln follows the fork's prepared layout, but the fork's loader has not been run on Kiln's files.",
    ),
}


def fork_launch(deployment: Deployment, port: int) -> Launch:
    """The launch, without the Python that runs it."""
    launcher = LAUNCHERS[family := family_in(deployment.folder)]
    _check(deployment, launcher)
    folder = deployment.folder if launcher.loads_original else deployment.folder / PREPARED
    command = ["-m", f"vllm_gaudi.entrypoints.{family}", str(folder)]
    command += ["--host", LOOPBACK, "--port", str(port), "--served-model-name", deployment.name]
    command += ["--tensor-parallel-size", str(deployment.tp), "--pipeline-parallel-size", str(deployment.pp)]
    if deployment.max_model_len:
        command += ["--max-model-len", str(deployment.max_model_len)]
    if not launcher.loads_original and 0 < (deployment.max_model_len or 0) <= SHORT_CONTEXT:
        command += ["--block-size", str(SHORT_CONTEXT), "--max-num-seqs", "1"]
    elif deployment.max_num_seqs:
        command += ["--max-num-seqs", str(deployment.max_num_seqs)]
    # The launchers refuse another kernel library, and both load FP8 that reaches 448.
    env = dict.fromkeys(("QUANT_CONFIG", "GC_KERNEL_PATH", "VLLM_SCALE_ADJUSTMENT", TARGET_VARIABLE))
    return Launch(command + deployment.extra_flags, env, port, grace_s=STOP_GRACE_S)


def _check(deployment: Deployment, launcher: Launcher) -> None:
    layouts = " or ".join(f"--tp {tp} --pp {pp}" for tp, pp in launcher.layouts)
    if deployment.inc or deployment.buckets:
        raise InputError("The fork takes neither a QUANT_CONFIG nor a bucket file. Leave them out.")
    if launcher.loads_original:
        if deployment.prepared:
            raise InputError(f"{launcher.note} Serve the original of {deployment.folder}.")
        if (deployment.max_model_len or 0) > SHORT_CONTEXT or (deployment.max_num_seqs or 0) > 1:
            raise InputError(f"The fork serves V4 to one request of up to {SHORT_CONTEXT} tokens. Lower the limits.")
    elif not deployment.prepared or deployment.target != "gaudi2":
        raise InputError(
            "The fork serves V4.1 only from rank files, on Gaudi 2. "
            f"Make them with `kiln run --target gaudi2`, at {layouts}."
        )
    if (deployment.tp, deployment.pp) not in launcher.layouts or deployment.dp > 1 or deployment.expert_parallel:
        raise InputError(f"The fork serves this model only at {layouts}. Prepare and serve it at those sizes.")
