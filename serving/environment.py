"""Defaults for the libraries that Kiln uses. What the user has set stays."""

import logging
import os

TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",  # MLflow does not take DO_NOT_TRACK=1
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
# OpenMP's threads spin for milliseconds at every barrier. Beside a booting server, that slows measuring tenfold.
SHARED_CORES = {"GOMP_SPINCOUNT": "10000"}
_DISCARD = logging.NullHandler()


def switch_telemetry_off() -> None:
    for name, value in TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)


def set_library_defaults() -> None:
    """Turn telemetry off and share cores, here and in child processes. Call it before the libraries are imported."""
    for name, value in (TELEMETRY_OFF | SHARED_CORES).items():
        os.environ.setdefault(name, value)


def log_only_where_asked() -> None:
    """Keep Python from printing Kiln's warnings in a program that has not set up logging."""
    logging.getLogger("kiln").addHandler(_DISCARD)
