import json
import os
import subprocess
import sys

import pytest

from support.tiny_models import save_tiny_model

TEXTS = ["A kiln hardens clay.", "Twelve times twelve is 144, and its root is 12.", "def double(x):\n    return 2 * x"]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {family: save_tiny_model(folder / family, family) for family in ("llama", "mixtral", "qwen2_moe")}


@pytest.fixture(scope="session")
def calibrate(tmp_path_factory, models):
    """Run `kiln calibrate`, and return the tree that it wrote."""
    folder = tmp_path_factory.mktemp("calibrate")
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PREFECT_", "MLFLOW_"))}

    def run(family, *flags):
        command = [sys.executable, "-m", "kiln.cli.main", "calibrate", "-m", models[family], "-d", "data.jsonl"]
        done = subprocess.run(
            [*command, "-o", "out", *flags],
            cwd=folder,
            env=environment | {"KILN_HOME": str(folder / "home")},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return folder / "out" / family

    return run


@pytest.fixture(scope="session")
def dense_tree(calibrate):
    return calibrate("llama", "-t", "2", "--target", "gaudi2")


@pytest.fixture(scope="session")
def moe_tree(calibrate):
    return calibrate("qwen2_moe", "-t", "2", "-u", "-r", "1", "--target", "gaudi3")
