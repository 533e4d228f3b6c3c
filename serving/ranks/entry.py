"""vLLM's entry point. It does nothing unless Kiln's launcher asks for per-rank files."""

import os

LOAD_FORMAT = "kiln_ranks"  # also the plugin's name
SWITCH_VARIABLE = "KILN_RANK_FILES"


def register() -> None:
    if os.environ.get(SWITCH_VARIABLE):
        from vllm.model_executor.model_loader import register_model_loader

        from kiln.serving.ranks.loader import RankLoader

        register_model_loader(LOAD_FORMAT)(RankLoader)
