"""Stands in for `vllm serve` on a card: it logs how it was started, and answers with made-up tokens.

STAND_IN_BEHAVIOUR is JSON, from the name that a model is served under to the fields of its Behaviour.
"""

import json
import os
import sys
from pathlib import Path

from made_up_server import Behaviour, make_server


def flag(name):
    return sys.argv[sys.argv.index(name) + 1]


names = ("QUANT_CONFIG", "VLLM_SCALE_ADJUSTMENT", "VLLM_WORKER_MULTIPROC_METHOD", "KILN_CPU_TARGET")
host = ("HABANA_VISIBLE_MODULES", "PT_HPU_RECIPE_CACHE_CONFIG", "VLLM_BUCKETING_FROM_FILE")
env, host = ({name: os.environ.get(name) for name in some} for some in (names, host))
print(json.dumps({"arguments": sys.argv[1:], "env": env, "host": host}), flush=True)
print("Warmup finished in 7 secs, allocated 1 GiB of device memory", flush=True)

for module in (os.environ.get("STAND_IN_TAKES") or os.environ["KILN_MODULES"]).split(","):
    Path(os.environ["KILN_CARD_LOCKS"], f"taken-{module}").write_text(str(os.getpid()))

config = (Path(sys.argv[2]) / "config.json").read_text()
noise = 0 if "quantization_config" not in config else 0.1 if "fp8_inc" in sys.argv else 0.09
faults = json.loads(os.environ.get("STAND_IN_BEHAVIOUR", "{}")).get(flag("--served-model-name"), {})
make_server(Behaviour(**{"noise": noise} | faults), int(flag("--port"))).serve_forever()
