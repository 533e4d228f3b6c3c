"""A Deployment and its Service, with the script in a ConfigMap."""

import math
from collections.abc import Mapping
from typing import Any

from kiln.core.disk.files import fingerprint
from kiln.core.errors import InputError
from kiln.serving.export.release import CPUS, HUGE_PAGES_MIB, MEMORY_GIB, PORT, Exported
from kiln.serving.export.script import SCRIPT

PROBE_S, GRACE_S = 15, 120
MOST_CONFIG_BYTES = 1 << 20
KEY_VARIABLE = "VLLM_API_KEY"
FETCHER_IMAGE = "amazon/aws-cli:2.27.50"
IN_CONTAINER = {"MODEL_DIR": "/model", "GRAPH_CACHE": "/graphs", "SERVE_HOST": "0.0.0.0"}


def kubernetes_objects(
    release: Exported, files: Mapping[str, str], image: str, bucket: str | None
) -> list[dict[str, Any]]:
    """`bucket` is the s3:// prefix of the weights. Without one, they come from a claim."""
    if sum(len(text.encode()) for text in files.values()) > MOST_CONFIG_BYTES:
        raise InputError("The launch's files exceed the 1 MiB that a ConfigMap holds. Use a shorter bucket file.")
    selector = {"app.kubernetes.io/name": release.slug}
    labels = selector | {"app.kubernetes.io/version": str(release.version)}
    # Named by its content, so that a change rolls the pods and an undo finds the earlier one.
    config = f"{release.slug}-v{release.version}-{fingerprint(files)[:8]}"
    keys = {name.replace("/", "."): name for name in files}
    items = [{"key": key, "path": name} for key, name in keys.items()]
    pod = _pod(release, image, bucket, {"name": config, "items": items})
    deployment = {
        "replicas": 1,
        "selector": {"matchLabels": selector},
        # A new pod beside the old one would wait for cards that may not exist.
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
        "progressDeadlineSeconds": 2 * release.startup_seconds,
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    service = {"selector": selector, "ports": [{"name": "http", "port": PORT, "targetPort": "http"}]}

    def named(api: str, kind: str, name: str) -> dict[str, Any]:
        return {"apiVersion": api, "kind": kind, "metadata": {"name": name, "labels": labels}}

    return [
        named("v1", "ConfigMap", config)
        | {"immutable": True, "data": {key: files[name] for key, name in keys.items()}},
        named("apps/v1", "Deployment", release.slug) | {"spec": deployment},
        named("v1", "Service", release.slug) | {"spec": service},
    ]


def _pod(release: Exported, image: str, bucket: str | None, config: dict[str, Any]) -> dict[str, Any]:
    claim = {"persistentVolumeClaim": {"claimName": f"{release.slug}-weights", "readOnly": True}}
    weights = {"name": "weights", "mountPath": "/model", "readOnly": True}
    health = {"httpGet": {"path": "/health", "port": "http"}, "periodSeconds": PROBE_S, "timeoutSeconds": 10}
    limits = {
        "habana.ai/gaudi": release.cards,
        "hugepages-2Mi": f"{release.for_its_cards(HUGE_PAGES_MIB, 2)}Mi",
        "memory": f"{release.for_its_cards(MEMORY_GIB)}Gi",
    }
    key = {"secretKeyRef": {"name": f"{release.slug}-key", "key": KEY_VARIABLE, "optional": True}}
    settings = [{"name": name, "value": value} for name, value in IN_CONTAINER.items()]
    server = {
        "name": "vllm",
        "image": image,
        "command": ["bash", f"/release/{SCRIPT}"],
        "env": [*settings, {"name": KEY_VARIABLE, "valueFrom": key}],
        "ports": [{"name": "http", "containerPort": PORT}],
        "resources": {"requests": {"cpu": release.for_its_cards(CPUS)}, "limits": limits},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"add": ["SYS_NICE"]}},
        "startupProbe": health | {"failureThreshold": math.ceil(release.startup_seconds / PROBE_S)},
        "readinessProbe": health | {"failureThreshold": 4},
        "volumeMounts": [
            {"name": "release", "mountPath": "/release", "readOnly": True},
            weights | ({} if bucket else {"subPath": f"v{release.version}"}),
            {"name": "graphs", "mountPath": "/graphs"},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
        ],
    }
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT, which vLLM reads
        "terminationGracePeriodSeconds": GRACE_S,
        **({"initContainers": [_fetcher(release, bucket)]} if bucket else {}),
        "containers": [server],
        "volumes": [
            {"name": "release", "configMap": config},
            {"name": "weights", **({"emptyDir": {}} if bucket else claim)},
            {"name": "graphs", "emptyDir": {}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
        ],
    }


def _fetcher(release: Exported, bucket: str) -> dict[str, Any]:
    return {
        "name": "weights",
        "image": FETCHER_IMAGE,
        "args": ["s3", "sync", "--only-show-errors", bucket.replace("$", "$$"), "/model"],
        "envFrom": [{"secretRef": {"name": f"{release.slug}-s3", "optional": True}}],
        "resources": {"requests": {"ephemeral-storage": f"{math.ceil(release.weight_bytes / 2**30) + 1}Gi"}},
        "securityContext": {"allowPrivilegeEscalation": False},
        "volumeMounts": [{"name": "weights", "mountPath": "/model"}],
    }
