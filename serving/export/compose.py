"""A compose file for one host."""

from typing import Any

from kiln.serving.export.kubernetes import GRACE_S, IN_CONTAINER, KEY_VARIABLE, PROBE_S
from kiln.serving.export.release import PORT, Exported
from kiln.serving.export.script import SCRIPT

IS_HEALTHY = f"import urllib.request as u; u.build_opener(u.ProxyHandler({{}})).open('http://127.0.0.1:{PORT}/health')"


def compose_file(release: Exported, content: str, image: str | None, weights: str | None) -> dict[str, Any]:
    """`content` is a hash of the script's files. `weights` is their folder, if that lies beside the file."""

    def mount(source: str, target: str) -> dict[str, Any]:
        return {"type": "bind", "source": source, "target": target, "read_only": True}

    cards = ",".join(map(str, range(release.cards)))
    folder = f"./{_literal(weights)}" if weights else "${MODEL_DIR:?set it to the folder that holds the weights}"
    server = {
        "image": _literal(image) if image else "${VLLM_IMAGE:?set it to Intel's vLLM image for Gaudi}",
        "entrypoint": ["bash", f"/release/{SCRIPT}"],
        "labels": {"release": f"{release.name}/{release.version}/{content}"},  # or `up` would keep the earlier one
        "runtime": "habana",
        "environment": IN_CONTAINER | {KEY_VARIABLE: None, "HABANA_VISIBLE_DEVICES": f"${{CARDS:-{cards}}}"},
        "ports": [f"${{SERVE_HOST:-127.0.0.1}}:${{SERVE_PORT:-{PORT}}}:{PORT}"],
        "volumes": [mount(".", "/release"), mount(folder, "/model"), "graphs:/graphs"],
        "ipc": "host",
        "cap_add": ["SYS_NICE"],
        "ulimits": {"memlock": -1},  # for the host's huge pages
        "healthcheck": {
            "test": ["CMD", "python3", "-c", IS_HEALTHY],
            "interval": f"{PROBE_S}s",
            "start_period": f"{release.startup_seconds}s",
        },
        "stop_grace_period": f"{GRACE_S}s",
        "restart": "unless-stopped",
    }
    return {"name": release.slug, "services": {"vllm": server}, "volumes": {"graphs": {}}}


def _literal(text: str) -> str:
    return text.replace("$", "$$")
